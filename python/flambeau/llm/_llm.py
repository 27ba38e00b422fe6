"""A compiled language model."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau._objects import PagedCache, wrap
from flambeau.llm._engine import TextEngine, is_ids, is_prompt
from flambeau.llm._options import Options
from flambeau.llm._reply import Reply, ReplyStream, extend


class LLM:
    """Made by `compile` or `load`. The calls of all threads share one batch and one KV cache.

    A prompt is a text, a list of token ids, or a list of chat messages such as
    `{"role": "user", "content": "Hello"}`. docs/llm.md lists the options.
    """

    def __init__(self, model: Model, cache_bytes: int | None = None) -> None:
        self._model, self._cache_bytes = model, cache_bytes
        self.engine = TextEngine(model, cache_bytes)
        self._settings = self.engine.settings
        self._idle_decoders: list[_runtime.Decoder] = []  # For `forward`, one for each thread.

    def __reduce__(self) -> tuple[Any, ...]:
        return LLM, (self._model, self._cache_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.flam` file, with the tokenizer, the chat template and the settings in it."""
        self._model.save(path)

    @property
    def has_chat_template(self) -> bool:
        return self.engine.has_tokenizer and "default" in self.engine.text.templates

    def generate(self, prompts: Any, max_new_tokens: int = 64, **options: Any) -> Any:
        """The reply to a prompt, or a list of replies to a list of prompts.

        A reply is token ids if its prompt was, and otherwise text. With `logprobs` it is a `Reply`.
        With `n`, each prompt has a list of replies.
        """
        if is_prompt(prompts):
            return self.generate([prompts], max_new_tokens, **options)[0]
        prompts, chosen = (
            _listed(prompts),
            self.engine.options(max_new_tokens=max_new_tokens, **options),
        )
        streams = self._start(prompts, chosen)
        replies = [Reply() for _ in streams]
        for position, part in self._parts(streams):
            extend(replies[position], part)
        n, results = chosen.n or 1, []
        for position, prompt in enumerate(prompts):
            own: list[Any] = replies[position * n : (position + 1) * n]
            if chosen.native.logprobs is None:
                own = [reply.tokens if is_ids(prompt) else reply.text for reply in own]
            results.append(own if chosen.n else own[0])
        return results

    def stream(self, prompt: Any, max_new_tokens: int = 64, **options: Any) -> Iterator[Any]:
        """Yields the reply as it is generated: token ids, pieces of text, or `Reply` parts.

        For a list of prompts, or with `n`, each item is a pair (index of the reply, piece). Closing
        or dropping the iterator cancels what is left.
        """
        chosen = self.engine.options(max_new_tokens=max_new_tokens, **options)
        is_single = is_prompt(prompt)
        prompts = [prompt] if is_single else _listed(prompt)
        are_ids = list(map(is_ids, prompts))

        def items(streams: list[ReplyStream]) -> Iterator[Any]:
            for position, part in self._parts(streams):
                pieces: list[Any] = [part.text] if part.text else []
                if chosen.native.logprobs is not None:
                    pieces = [part]
                elif are_ids[position // (chosen.n or 1)]:
                    pieces = part.tokens
                for piece in pieces:
                    yield piece if is_single and not chosen.n else (position, piece)

        return items(self._start(prompts, chosen))

    def transcribe(
        self,
        samples: ArrayLike,
        language: str | None = None,
        task: str | None = None,
        *,
        max_new_tokens: int | None = None,
        as_ids: bool = False,
    ) -> Any:
        """Whisper's text for mono float samples at 16 kHz, of any length.

        `language` is a code or a name, such as "fr" or "French", and is detected unless the model
        names one. `task` is "transcribe", or "translate", into English. `max_new_tokens` is for
        each 30 seconds.
        """
        audio = np.asarray(samples)
        if audio.ndim != 1 or audio.dtype.kind != "f":
            raise InputError(
                "expected one channel of float samples from -1 to 1, "
                f"got {audio.dtype} {list(audio.shape)}"
            )
        if task not in (None, "transcribe", "translate"):
            raise InputError(f"expected task to be 'transcribe' or 'translate', got {task!r}")
        Options({"max_new_tokens": max_new_tokens})
        if self._settings.speech is None:
            raise InputError("this model takes no speech")
        own = json.loads(self._model._native.asset("speech.json") or "")
        name = str(language or own["language"] or "").lower()
        if name and name not in (own["languages"] or ("en", "english")):
            raise InputError(f"the model does not know the language {name!r}")
        task = task or own["task"] or ("transcribe" if name else "")
        audio = np.ascontiguousarray(audio, np.float32)
        ids = self.engine.native.transcribe(audio, own["languages"].get(name), task, max_new_tokens)
        if as_ids:
            return ids
        last_word = self._settings.speech.no_timestamps or self._settings.vocabulary
        detokeniser = self.engine.text.detokeniser
        return detokeniser.decode([x for x in ids if x < last_word], hidden=detokeniser.special)

    def encode(self, prompt: Any, **variables: Any) -> list[int]:
        """Returns a prompt's token ids. A chat template also gets `variables`, such as `tools`."""
        return self.engine.encode(prompt, Options({"chat_template_kwargs": variables}))[0]

    def statistics(self) -> dict[str, int]:
        """The KV cache's pages, the requests that run and wait, and counts of tokens so far."""
        return self.engine.native.statistics()

    def new_cache(self, pages: int, sequences: int = 16) -> PagedCache:
        """A KV cache for `forward`, in which you fork and roll back sequences yourself.

        If the model has recurrent layers, the cache has room for the states of so many sequences.
        """
        cache = wrap(_runtime.Decoder(self._model._native).new_cache(pages, sequences))
        assert isinstance(cache, PagedCache)
        return cache

    def forward(
        self, cache: PagedCache, tokens: Mapping[int, Sequence[int]], *, every: bool = False
    ) -> NDArray[np.float32]:
        """Appends tokens to sequences, and returns the logits after each sequence's last token.

        With `every`, it returns the logits after every new token.
        """
        if self._settings.start_tokens:
            raise InputError("forward is for decoders; an encoder-decoder only generates")
        rows = []
        for sequence, ids in tokens.items():
            # As in one call of a transformers model, RoPE is scaled for the length after the step.
            length = cache.length(int(sequence)) + len(ids)
            rows.append((int(sequence), list(map(int, ids)), len(ids) if every else 1, length, 0))
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = _runtime.Decoder(self._model._native)
        logits: NDArray[np.float32] = decoder.step(cache._handle(), rows)
        self._idle_decoders.append(decoder)
        return logits

    def _start(self, prompts: list[Any], options: Options) -> list[ReplyStream]:
        """One stream for each reply. If any is refused, none is left running."""
        engine, grammar = self.engine, None
        if options.json_schema is not None:
            from flambeau.llm._grammar import schema_text

            grammar = engine.grammars.of(schema_text(options.json_schema))
        streams: list[ReplyStream] = []
        try:
            for prompt in [engine.prompt_of(each, options) for each in prompts]:
                for choice in range(options.n or 1):
                    streams.append(engine.submit(prompt, options, grammar, choice))
        except BaseException:
            for stream in streams:
                stream.cancel()
            raise
        return streams

    def _parts(self, streams: list[ReplyStream]) -> Iterator[tuple[int, Reply]]:
        """Runs the engine's steps, in turn with other threads, until these replies have ended."""
        unfinished = dict(enumerate(streams))
        try:
            while unfinished:
                ready = [position for position, stream in unfinished.items() if stream.has_output]
                if not ready:
                    self.engine.native.step()
                for position in ready:
                    part = streams[position].read()
                    if part.finish_reason:
                        unfinished.pop(position).check()
                    yield position, part
        finally:
            for stream in unfinished.values():
                stream.cancel()


def _listed(prompts: Any) -> list[Any]:
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
        raise InputError(f"expected a prompt or a list of them, got {prompts!r:.80}")
    return list(prompts)
