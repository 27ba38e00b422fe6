"""Wraps the native encoder to take text. `LLM` and the server are both built on it."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau.llm._engine import is_ids
from flambeau.llm._options import ContextError
from flambeau.llm._runner import Runner

Rows = NDArray[np.float32]


class Tokens(NamedTuple):
    """An EncoderText of src/generate/encoder.h."""

    ids: list[int]
    types: list[int]
    unpooled: int


class TextEncoder(Runner[_runtime.Encoder]):
    def __init__(self, model: _runtime.Model, settings: bytes) -> None:
        """_convert/encoder.py writes the settings."""
        self._settings = json.loads(settings)
        self.labels: list[str] = self._settings["labels"]
        """A classifier's or a reranker's. An embedding model has none."""
        self.most_tokens: int = self._settings["most_tokens"]
        super().__init__(model, functools.partial(_runtime.Encoder, model, self._settings["packs"]))

    def prompt_named(self, name: str | None) -> str | None:
        prompts = self._settings["prompts"]
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"the model has no prompt named {name!r:.80}; it has {known}")
        return None if name is None else str(prompts[name] or "")

    @property
    def _default_prompt(self) -> str:
        return self.prompt_named(self._settings["default_prompt"]) or ""

    def tokens_of(self, texts: Sequence[Any], prompt: str | None, truncates: bool) -> list[Tokens]:
        """Each is a text, or its final token ids. With no `prompt`, a text gets the default one."""
        if prompt and any(map(is_ids, texts)):
            raise InputError("a prompt goes before a text, and not before token ids")
        prompt = self._default_prompt if prompt is None else prompt
        strings = [prompt + _as_text(x) for x in texts if not is_ids(x)]
        encoded, unpooled = iter(self._ids_of(strings, truncates) if strings else ()), 0
        if prompt and not self._settings["pools_prompt"]:
            ids = self._framed(self._ids_of([prompt], True), True).ids
            unpooled = len(ids) - (ids[-1] in self.text.detokeniser.special)
        return [
            self._framed([next(encoded)], truncates)._replace(unpooled=unpooled)
            if isinstance(each, str)
            else self._from_ids(list(map(int, each)), truncates)
            for each in texts
        ]

    def tokens_of_pairs(
        self, query: str, documents: Sequence[str], truncates: bool
    ) -> list[Tokens]:
        texts = [self._default_prompt + _as_text(query), *map(_as_text, documents)]
        first, *seconds = self._ids_of(texts, truncates)
        return [self._framed([first, each], truncates) for each in seconds]

    def run(self, texts: list[Tokens]) -> Rows:
        """Runs steps, in turn with other threads, until these texts are done."""
        if not texts:
            return np.zeros((0, self._settings["width"]), np.float32)
        request = self.native.submit(texts)
        try:
            while not request.has_finished:
                self.native.step()
        finally:
            request.cancel()
        return request.rows()

    def vectors(self, rows: Rows, dimensions: int | None) -> Rows:
        """Shorter vectors are normalised again, if the model normalises."""
        if dimensions is None or dimensions == rows.shape[1]:
            return rows
        if not (isinstance(dimensions, int) and 0 < dimensions < rows.shape[1]):
            raise InputError(f"expected dimensions from 1 to {rows.shape[1]}, got {dimensions!r}")
        rows = rows[:, :dimensions]
        norms = np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        return rows / norms if self._settings["normalises"] else rows

    # A classifier's row has a score for each label, and then a probability for each.
    def scores(self, rows: Rows) -> Rows:
        return rows[:, 0] if len(self.labels) == 1 else rows[:, : len(self.labels)]

    def probabilities(self, rows: Rows) -> Rows:
        return rows[:, len(self.labels) :]

    def _ids_of(self, texts: list[str], truncates: bool) -> list[list[int]]:
        for text in texts:
            self.text.check(text, None if truncates else self.most_tokens)
        encoded = self.text.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [list(x.ids) for x in encoded]

    @functools.cached_property
    def _frames(self) -> list[list[tuple[int | None, list[int], int]]]:
        """For one text and for a pair: the runs of tokens. Each has the index of its text, or else
        None and the tokenizer's own tokens, and then its type id."""
        frames = []
        for texts in ("a",), ("a", "a"):
            made = self.text.tokenizer.encode(*texts)
            rows = zip(made.sequence_ids, made.type_ids, made.ids, strict=True)
            runs = itertools.groupby(rows, lambda row: row[:2])
            frames.append([(text, [x[2] for x in run], kind) for (text, kind), run in runs])
        return frames

    def _framed(self, texts: list[list[int]], truncates: bool) -> Tokens:
        frame = self._frames[len(texts) - 1]
        room = self.most_tokens - sum(len(own) for text, own, _ in frame if text is None)
        lengths = list(map(len, texts))
        self._require_room(self.most_tokens - room + sum(lengths), truncates)
        kept, ids, types = _longest_first(lengths, max(room, 0)), [], []
        for text, own, kind in frame:
            if text is not None:
                start = lengths[text] - kept[text] if self._settings["truncates_start"] else 0
                own = texts[text][start : start + kept[text]]
            ids += own
            types += [kind] * len(own)
        return Tokens(ids, types, 0)

    def _from_ids(self, ids: list[int], truncates: bool) -> Tokens:
        if strays := [x for x in ids if not 0 <= x < self._settings["vocabulary"]]:
            raise InputError(f"the model has no token {strays[0]}; send text, and not ids")
        if not self.has_tokenizer:
            self._require_room(len(ids), truncates)
            return Tokens(ids[: self.most_tokens], [], 0)
        frame = self._frames[0]
        before, after = (own if text is None else [] for text, own, _ in (frame[0], frame[-1]))
        inner = ids[len(before) : len(ids) - len(after)]
        if ids != before + inner + after:  # Some clients send the ids of OpenAI's tokenizer.
            raise InputError(
                "these ids lack the special tokens that the model's tokenizer puts around a text, "
                "so they may be another tokenizer's; send text"
            )
        return self._framed([inner], truncates)

    def _require_room(self, count: int, truncates: bool) -> None:
        if count > self.most_tokens and not truncates:
            raise ContextError(
                f"a text has {count} tokens, and the model takes {self.most_tokens}; "
                "shorten it, or set truncate"
            )


def _as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"expected a text, got {value!r:.80}")
    return value


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps, if they are taken from the longer one first."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(x, room) for x in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
