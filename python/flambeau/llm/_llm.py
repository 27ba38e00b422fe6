"""A compiled language model, encoder or model of speech."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau._objects import PagedCache, wrap
from flambeau.llm._encoder import TextEncoder
from flambeau.llm._engine import TextEngine, is_ids, is_prompt
from flambeau.llm._options import Options
from flambeau.llm._reply import Reply, ReplyStream, extend
from flambeau.llm._speech import Transcriber, samples_of


class LLM:
    """Made by `compile` or `load`. The calls of all threads share one batch and one KV cache.

    A prompt is a text, a list of token ids, or a list of chat messages such as
    `{"role": "user", "content": "Hello"}`. docs/llm.md lists the options.
    """

    def __init__(self, model: Model, cache_bytes: int | None = None) -> None:
        self._model, self._cache_bytes = model, cache_bytes
        native, encoding = model._native, model._native.asset("encoder.json")
        self._part = TextEncoder(native, encoding) if encoding else TextEngine(model, cache_bytes)
        self._idle_decoders: list[_runtime.Decoder] = []  # For `forward`, one for each thread.

    @functools.cached_property
    def tasks(self) -> tuple[str, ...]:
        """What it can do: "generate", "transcribe", "embed", or "classify" and "score"."""
        if isinstance(self._part, TextEncoder):
            return ("classify", "score") if self._part.labels else ("embed",)
        return ("transcribe",) if self._part.settings.speech else ("generate",)

    def part_for(self, task: str) -> Any:
        """The TextEngine or the TextEncoder."""
        if task not in self.tasks:
            lacks = "takes no speech" if task == "transcribe" else f"cannot {task}"
            has = (
                "takes speech" if "transcribe" in self.tasks else f"can {' and '.join(self.tasks)}"
            )
            raise InputError(f"this model {lacks}; it {has}")
        return self._part

    @property
    def engine(self) -> TextEngine:
        return self._part if isinstance(self._part, TextEngine) else self.part_for("generate")

    @functools.cached_property
    def transcriber(self) -> Transcriber:
        return Transcriber(self.part_for("transcribe"), self._model._native)

    def __reduce__(self) -> tuple[Any, ...]:
        return LLM, (self._model, self._cache_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.flam` file, with the tokenizer, the chat template and the settings in it."""
        self._model.save(path)

    @property
    def has_chat_template(self) -> bool:
        has_text = "generate" in self.tasks and self.engine.has_tokenizer
        return has_text and "default" in self.engine.text.templates

    @property
    def labels(self) -> list[str]:
        """A classifier's, in the order of its probabilities."""
        return list(self.part_for("classify").labels)

    def generate(self, prompts: Any, max_new_tokens: int = 64, **options: Any) -> Any:
        """The reply to a prompt, or a list of replies to a list of prompts.

        A reply is token ids if its prompt was, and otherwise text. With `logprobs` it is a `Reply`.
        With `n`, each prompt has a list of replies.
        """
        if is_prompt(prompts):
            return self.generate([prompts], max_new_tokens, **options)[0]
        prompts = _listed(prompts)
        chosen = self.engine.options(max_new_tokens=max_new_tokens, **options)
        replies = self._whole(self._start(prompts, chosen))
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

    def chat(self, messages: Any, max_new_tokens: int | None = None, **options: Any) -> Reply:
        """The reply, with its `reasoning` and its `tool_calls` apart from its `text`.

        By default it may fill the rest of the context.
        """
        return self._whole(self._start_chat(messages, max_new_tokens, options))[0]

    def stream_chat(
        self, messages: Any, max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[Reply]:
        """Yields the parts of what `chat` returns, as they are generated."""
        return (
            part for _, part in self._parts(self._start_chat(messages, max_new_tokens, options))
        )

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> NDArray[np.float32]:
        """A text's vector, or a row for each of a list of texts, as sentence-transformers gives.

        `prompt` goes before each text. `prompt_name` picks one of the model's own, such as "query".
        A text beyond the model's length is cut, or is an InputError if `truncate` is false.
        """
        encoder: TextEncoder = self.part_for("embed")
        prompt = encoder.prompt_named(prompt_name) if prompt is None else prompt
        rows = encoder.run(encoder.tokens_of(_each_of(texts), prompt, truncate))
        return _like(texts, encoder.vectors(rows, dimensions))

    def score(self, query: str, documents: Any, *, truncate: bool = True) -> NDArray[np.float32]:
        """How well each document fits the query, as sentence-transformers' CrossEncoder says."""
        encoder: TextEncoder = self.part_for("score")
        rows = encoder.run(encoder.tokens_of_pairs(query, _each_of(documents), truncate))
        return _like(documents, encoder.scores(rows))

    def classify(self, texts: Any, *, truncate: bool = True) -> NDArray[np.float32]:
        """The probability of each of `labels` for a text, or a row of them for each of a list."""
        encoder: TextEncoder = self.part_for("classify")
        rows = encoder.run(encoder.tokens_of(_each_of(texts), "", truncate))
        return _like(texts, encoder.probabilities(rows))

    def transcribe(
        self,
        samples: Any,
        language: str | None = None,
        task: str | None = None,
        *,
        timestamps: bool = False,
        prompt: str | None = None,
        max_new_tokens: int | None = None,
        as_ids: bool = False,
    ) -> Any:
        """Whisper's text for an audio file, or for mono float samples at 16 kHz, of any length.

        `language` is a code or a name, such as "fr" or "French", and is detected unless the model
        names one. `task` is "transcribe", or "translate", into English. With `timestamps`, the
        result is a list of `Segment`s. `prompt` is text that the recording goes on from.
        `max_new_tokens` is for each 30 seconds.
        """
        whisper = self.transcriber
        made = whisper(samples_of(samples), language, task, timestamps, prompt, max_new_tokens)
        if as_ids:
            return made.tokens
        return whisper.segments_of(made) if timestamps else whisper.text_of(made.tokens)

    def encode(self, prompt: Any, **variables: Any) -> list[int]:
        """Returns a prompt's token ids. A chat template also gets `variables`, such as `tools`."""
        if isinstance(self._part, TextEncoder):
            return self._part.tokens_of([prompt], "", truncates=True)[0].ids
        return self.engine.encode(prompt, Options({"chat_template_kwargs": variables}))[0]

    def statistics(self) -> dict[str, int]:
        """The KV cache's pages, the requests that run and wait, and counts of tokens so far."""
        return self._part.native.statistics()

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
        if self.engine.settings.start_tokens:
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
        engine, task = self.engine, self.engine.grammar_task(options)
        grammar = engine.grammars.of(task) if task else None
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

    def _start_chat(self, messages: Any, most: int | None, given: Any) -> list[ReplyStream]:
        options = self.engine.options(max_new_tokens=most, **given)
        if options.n is not None:
            raise InputError("a chat has one reply; n is for generate and stream")
        options.most_tokens = sys.maxsize if most is None else None
        options.parse_replies()
        return self._start([messages], options)

    def _whole(self, streams: list[ReplyStream]) -> list[Reply]:
        replies = [Reply() for _ in streams]
        for position, part in self._parts(streams):
            extend(replies[position], part)
        return replies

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


def _each_of(texts: Any) -> list[Any]:
    return [texts] if isinstance(texts, str) or is_ids(texts) else _listed(texts)


def _like(texts: Any, rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """One text has one row, and not a list of one."""
    return rows[0] if isinstance(texts, str) or is_ids(texts) else rows
