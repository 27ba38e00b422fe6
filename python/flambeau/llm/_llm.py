"""A compiled language model."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flambeau._errors import InputError
from flambeau._model import Model
from flambeau._objects import PagedCache
from flambeau.llm._decoder import Batcher, DecoderSpec, Logits, Request, step
from flambeau.llm._sampling import Sampler

if TYPE_CHECKING:
    from flambeau.llm._text import Text


@dataclass(frozen=True)
class _Options:
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    seed: int | None = None
    stop_tokens: Collection[int] | None = None
    max_batch: int = 32
    prefill_chunk: int = 512


class LLM:
    """Made by `compile`. Any number of threads may generate with it at once.

    A prompt is a text, a list of token ids, or a list of chat messages such as
    `{"role": "user", "content": "Hello"}`. The options of `generate` and `stream` are:

    - `temperature` (0 is greedy), `top_k`, `top_p` and `seed`;
    - `stop_tokens`, by default the model's own. A reply's ids end with the one that stopped it;
    - `max_batch`, the prompts that run together, and `prefill_chunk`, the prompt tokens in a step.
    """

    def __init__(
        self, model: Model, spec: DecoderSpec, stops: list[int], text: Text | None
    ) -> None:
        self._model, self._spec, self._stops, self._text = model, spec, stops, text

    @property
    def has_chat_template(self) -> bool:
        return self._text is not None and self._text.template is not None

    def generate(self, prompts: Any, max_new_tokens: int = 64, **options: Any) -> Any:
        """The reply to a prompt, or a list for a list: new ids for ids, and else new text."""
        if _is_prompt(prompts):
            return self.generate([prompts], max_new_tokens, **options)[0]
        prompts = list(prompts)
        replies: list[list[int]] = [[] for _ in prompts]
        for number, token in self._tokens(prompts, max_new_tokens, _Options(**options)):
            replies[number].append(token)
        pairs = zip(prompts, replies, strict=True)
        return [ids if _is_ids(prompt) else self._own_text().decode(ids) for prompt, ids in pairs]

    def stream(self, prompt: Any, max_new_tokens: int = 64, **options: Any) -> Iterator[Any]:
        """The reply as it is made: each id for ids, and else pieces of text.

        For a list of prompts, each item is a prompt's position and its next id or piece.
        """
        if not _is_prompt(prompt):
            prompts = list(prompt)
            return self._interleave(
                prompts, self._tokens(prompts, max_new_tokens, _Options(**options))
            )
        return (piece for _, piece in self.stream([prompt], max_new_tokens, **options))

    def encode(self, prompt: Any) -> list[int]:
        if not _is_prompt(prompt):
            raise InputError(f"expected a text, token ids or chat messages, got {prompt!r}")
        return list(map(int, prompt)) if _is_ids(prompt) else self._own_text().encode(prompt)

    def new_cache(self, pages: int) -> PagedCache:
        """For `forward`, to fork and roll back sequences yourself."""
        return self._spec.new_cache(pages)

    def forward(
        self, cache: PagedCache, tokens: Mapping[int, Sequence[int]], *, every: bool = False
    ) -> Logits:
        """Adds tokens to sequences. Gives the logits after each one's last, or after all."""
        return step(self._model, cache, tokens, every)

    def _own_text(self) -> Text:
        if self._text is None:
            raise InputError("the model has no tokenizer; give it token ids")
        return self._text

    def _tokens(
        self, prompts: list[Any], wanted: int, options: _Options
    ) -> Iterator[tuple[int, int]]:
        if wanted < 0 or options.max_batch < 1 or options.prefill_chunk < 1:
            raise InputError(
                "max_new_tokens cannot be negative, nor max_batch or prefill_chunk zero"
            )
        requests = []
        for number, prompt in enumerate(prompts):
            sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
            requests.append(
                Request(number, self._checked(self.encode(prompt), wanted), wanted, sampler)
            )
        batcher = Batcher(
            self._model, self._spec, requests, options.max_batch, options.prefill_chunk
        )
        return batcher.tokens(self._stops if options.stop_tokens is None else options.stop_tokens)

    def _checked(self, ids: list[int], wanted: int) -> list[int]:
        vocabulary, longest = self._spec.vocabulary, self._spec.longest
        if not ids:
            raise InputError("a prompt needs at least one token")
        if strays := [token for token in ids if not 0 <= token < vocabulary]:
            raise InputError(f"expected token ids from 0 to {vocabulary - 1}, got {strays[0]}")
        if longest and len(ids) + wanted - 1 > longest:
            raise InputError(
                f"the model has {longest} positions, too few for {len(ids)} + {wanted} tokens"
            )
        return ids

    def _interleave(
        self, prompts: list[Any], tokens: Iterator[tuple[int, int]]
    ) -> Iterator[tuple[int, Any]]:
        streams = {n: self._own_text().stream() for n, p in enumerate(prompts) if not _is_ids(p)}
        for number, token in tokens:
            if number not in streams:
                yield number, token
            elif piece := streams[number].add(token):
                yield number, piece
        yield from ((number, rest) for number, text in streams.items() if (rest := text.finish()))


def _is_prompt(value: Any) -> bool:
    """As opposed to a list of prompts."""
    return isinstance(value, str) or _is_ids(value) or _holds_only(value, Mapping)


def _is_ids(value: Any) -> bool:
    return _holds_only(value.tolist() if hasattr(value, "tolist") else value, numbers.Integral)


def _holds_only(value: Any, kind: type) -> bool:
    return (
        isinstance(value, Sequence) and len(value) > 0 and all(isinstance(x, kind) for x in value)
    )
