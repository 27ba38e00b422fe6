"""A compiled language model."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau._objects import PagedCache
from flambeau.llm._options import Options
from flambeau.llm._reply import Reader, Reply, extend

if TYPE_CHECKING:
    from flambeau.llm._grammar import Grammars, Mask
    from flambeau.llm._text import Text


class LLM:
    """Made by `compile` or `load`. The calls of all threads share one batch and one KV cache.

    A prompt is a text, a list of token ids, or a list of chat messages such as
    `{"role": "user", "content": "Hello"}`. docs/llm.md lists the options.
    """

    def __init__(self, model: Model, cache_bytes: int | None = None) -> None:
        settings = _runtime.Generation.of(model._native)
        assert settings is not None
        self._model, self._settings, self._cache_bytes = model, settings, cache_bytes
        self._engines = {os.getpid(): self._new_engine()}

    def __reduce__(self) -> tuple[Any, ...]:
        return LLM, (self._model, self._cache_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.flam` file, with the tokenizer, the chat template and the settings in it."""
        self._model.save(path)

    @property
    def has_chat_template(self) -> bool:
        return self._has_tokenizer and "default" in self._text.templates

    def generate(self, prompts: Any, max_new_tokens: int = 64, **options: Any) -> Any:
        """The reply to a prompt, or a list for a list: new ids for ids, and else new text.

        With `logprobs` a reply is a `Reply`, and with `n` each prompt has a list of them.
        """
        if _is_prompt(prompts):
            return self.generate([prompts], max_new_tokens, **options)[0]
        prompts, chosen = _listed(prompts), Options({"max_new_tokens": max_new_tokens, **options})
        readers = self._start(prompts, chosen)
        replies = [Reply() for _ in readers]
        for position, part in self._parts(readers):
            extend(replies[position], part)
        n, results = chosen.n or 1, []
        for position, prompt in enumerate(prompts):
            own: list[Any] = replies[position * n : (position + 1) * n]
            if chosen.native.logprobs is None:
                own = [reply.tokens if _is_ids(prompt) else reply.text for reply in own]
            results.append(own if chosen.n else own[0])
        return results

    def stream(self, prompt: Any, max_new_tokens: int = 64, **options: Any) -> Iterator[Any]:
        """The reply as it is made: each id for ids, and else pieces of text, or `Reply` parts.

        For a list of prompts, or with `n`, each item follows its reply's position. Closing or
        dropping the iterator cancels what is left.
        """
        chosen = Options({"max_new_tokens": max_new_tokens, **options})
        is_single = _is_prompt(prompt)
        prompts = [prompt] if is_single else _listed(prompt)
        are_ids = list(map(_is_ids, prompts))

        def items(readers: list[Reader]) -> Iterator[Any]:
            for position, part in self._parts(readers):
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
        ids = self._engine.transcribe(audio, own["languages"].get(name), task, max_new_tokens)
        if as_ids:
            return ids
        last_word = self._settings.speech.no_timestamps or self._settings.vocabulary
        return self._text.decode([token for token in ids if token < last_word])

    def encode(self, prompt: Any, **variables: Any) -> list[int]:
        """A chat's template also sees `variables`, such as `tools`."""
        return self._encode(prompt, variables)

    def _encode(self, prompt: Any, variables: dict[str, Any]) -> list[int]:
        if not _is_prompt(prompt):
            raise InputError(f"expected a text, token ids or chat messages, got {prompt!r:.80}")
        if _is_ids(prompt):
            return list(map(int, prompt))
        if isinstance(prompt, str):
            return self._text.encode(prompt)
        return self._text.encode_chat(prompt, variables)

    def statistics(self) -> dict[str, int]:
        """The KV cache's pages, the requests that run and wait, and counts of tokens so far."""
        return self._engine.statistics()

    def new_cache(self, pages: int) -> PagedCache:
        """For `forward`, to fork and roll back sequences yourself."""
        s = self._settings
        return PagedCache(s.layers, s.heads, s.width, pages, window=s.window, dtype=s.page_dtype)

    def forward(
        self, cache: PagedCache, tokens: Mapping[int, Sequence[int]], *, every: bool = False
    ) -> NDArray[np.float32]:
        """Adds tokens to sequences. Gives the logits after each one's last, or after all."""
        if self._settings.start_tokens:
            raise InputError("forward is for decoders; an encoder-decoder only generates")
        ids = np.array([token for part in tokens.values() for token in part], np.int64)
        sequences = np.array(list(tokens), np.int64)
        counts = np.array([len(part) for part in tokens.values()], np.int64)
        keep = np.arange(len(ids)) if every else counts.cumsum() - 1
        lengths = (counts + np.array(list(map(cache.length, tokens)), np.int64)).repeat(counts)
        logits: NDArray[np.float32] = self._model(
            ids, sequences, counts, keep, lengths, sequences, cache
        )
        return logits

    @property
    def _engine(self) -> _runtime.Engine:
        """A fork may cut off a step, so a child process has an engine of its own."""
        if os.getpid() not in self._engines:
            self._engines.setdefault(os.getpid(), self._new_engine())
        return self._engines[os.getpid()]

    def _new_engine(self) -> _runtime.Engine:
        return _runtime.Engine(self._model._native, check_cache_bytes(self._cache_bytes))

    @functools.cached_property
    def _has_tokenizer(self) -> bool:
        return self._model._native.asset("text.json") is not None

    @functools.cached_property
    def _text(self) -> Text:
        tokenizer, settings = map(self._model._native.asset, ("tokenizer.json", "text.json"))
        if tokenizer is None or settings is None:
            raise InputError("the model has no tokenizer; it works only in token ids")
        from flambeau.llm._text import Text

        return Text(tokenizer, settings)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        from flambeau.llm._grammar import Grammars

        own = self._text.tokenizer.token_to_id(self._text.variables.get("eos_token", ""))
        stops = self._settings.stop_tokens or ([] if own is None else [own])
        return Grammars(self._text.tokenizer, self._settings.vocabulary, stops)

    def _start(self, prompts: list[Any], options: Options) -> list[Reader]:
        """One reader for each reply. If any is refused, none is left running."""
        readers: list[Reader] = []
        try:
            for prompt in prompts:
                ids = self._encode(prompt, options.variables)
                readers += self._submit(
                    ids, options, continues=isinstance(prompt, str) or _is_ids(prompt)
                )
        except BaseException:
            for reader in readers:
                reader.cancel()
            raise
        return readers

    def _submit(self, ids: list[int], options: Options, continues: bool) -> list[Reader]:
        """`continues` says whether the reply goes on from the prompt's text."""
        vocabulary, n = self._settings.vocabulary, options.n or 1
        if strays := [token for token in ids if not 0 <= token < vocabulary]:
            raise InputError(f"expected token ids from 0 to {vocabulary - 1}, got {strays[0]}")
        masks: Sequence[Mask | None] = [None] * n
        if options.json_schema is not None:
            masks = self._grammars.masks(options.json_schema, n)
            stops = {*(options.native.stop_tokens or ()), *self._grammars.stop_tokens}
            options.native.stop_tokens = list(stops)
        text = self._text if self._has_tokenizer or options.stop else None
        if text and continues:
            continues = not self._settings.start_tokens and text.decode(ids[-8:]) != ""
        return [
            Reader(
                self._engine,
                self._engine.submit(ids, options.native, choice, mask),
                len(ids),
                text.stream(continues) if text else None,
                options.stop,
            )
            for choice, mask in enumerate(masks)
        ]

    def _parts(self, readers: list[Reader]) -> Iterator[tuple[int, Reply]]:
        """Takes the engine's steps in turn with other threads, until these replies have ended."""
        unfinished = dict(enumerate(readers))
        try:
            while unfinished:
                ready = [position for position, reader in unfinished.items() if reader.has_news]
                if not ready:
                    self._engine.step()
                for position in ready:
                    yield position, readers[position].read()
                    if readers[position].has_finished:
                        del unfinished[position]
        finally:
            for reader in unfinished.values():
                reader.cancel()


def check_cache_bytes(size: Any) -> int:
    is_number = isinstance(size, numbers.Real)
    if size is not None and not (is_number and 1 <= size < 2**62):
        raise InputError(f"expected cache_bytes to be a positive number, got {size!r}")
    return int(size or 0)


def _listed(prompts: Any) -> list[Any]:
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
        raise InputError(f"expected a prompt or a list of them, got {prompts!r:.80}")
    return list(prompts)


def _is_prompt(value: Any) -> bool:
    """As opposed to a list of prompts."""
    return isinstance(value, str) or _is_ids(value) or _holds_only(value, _is_message)


def _is_ids(value: Any) -> bool:
    items = value.tolist() if hasattr(value, "tolist") else value
    return _holds_only(items, lambda item: isinstance(item, numbers.Integral))


def _is_message(value: Any) -> bool:
    """A mapping, a dataclass or a pydantic model."""
    return (
        isinstance(value, Mapping)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "model_dump")
    )


def _holds_only(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(map(test, value))
