"""Whisper, from a recording to its text. `LLM.transcribe` and the server are both built on it."""

from __future__ import annotations

import io
import json
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau.llm._engine import TextEngine
from flambeau.llm._extras import needing
from flambeau.llm._options import Options

SAMPLE_RATE = 16_000


class Segment(NamedTuple):
    """The times are in seconds."""

    start: float
    end: float
    text: str


def samples_of(audio: Any, most_seconds: float = math.inf) -> NDArray[np.float32]:
    """From a path, a binary file, a file's bytes, or samples."""
    if isinstance(audio, str | os.PathLike):
        with open(audio, "rb") as file:
            return samples_of(file, most_seconds)
    if isinstance(audio, bytes) or hasattr(audio, "read"):
        with needing("audio"):
            from flambeau.llm._audio import decode
        return decode(
            io.BytesIO(audio) if isinstance(audio, bytes) else audio, SAMPLE_RATE, most_seconds
        )
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InputError(
            "expected an audio file, or one channel of float samples from -1 to 1, "
            f"got {samples.dtype} {list(samples.shape)}"
        )
    return np.ascontiguousarray(samples, np.float32)


class Transcriber:
    def __init__(self, engine: TextEngine, model: _runtime.Model) -> None:
        self._engine, self._own = engine, json.loads(model.asset("speech.json") or "")

    def __call__(
        self,
        samples: NDArray[np.float32],
        language: str | None,
        task: str | None,
        timestamps: bool,
        prompt: str | None,
        max_new_tokens: int | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> _runtime.Transcript:
        """`watch` is called between steps, and may raise to stop the work."""
        if task not in (None, "transcribe", "translate"):
            raise InputError(f"expected task to be 'transcribe' or 'translate', got {task!r}")
        Options({"max_new_tokens": max_new_tokens})  # This checks the value.
        name, languages = (
            str(language or self._own["language"] or "").lower(),
            self._own["languages"],
        )
        if name and name not in (languages or ("en", "english")):
            raise InputError(f"the model does not know the language {name!r:.80}")
        task = task or self._own["task"] or ("transcribe" if name else "")
        before = self._tokens_before(prompt) if prompt else []
        return self._engine.native.transcribe(
            samples, languages.get(name), task, max_new_tokens, bool(timestamps), before, watch
        )

    def _tokens_before(self, prompt: str) -> list[int]:
        """It keeps the prompt's end, and leaves half of the positions for the transcript."""
        text, most = self._engine.text, self._engine.settings.positions // 2 - 1
        if (mark := text.tokenizer.token_to_id("<|startofprev|>")) is None:
            raise InputError("the model takes no prompt")
        return [mark, *text.encode_as_typed(" " + prompt.strip())[-most:]]

    def text_of(self, tokens: list[int]) -> str:
        settings, detokeniser = self._engine.settings, self._engine.text.detokeniser
        last_word = (settings.speech and settings.speech.no_timestamps) or settings.vocabulary
        return detokeniser.decode([x for x in tokens if x < last_word], hidden=detokeniser.special)

    def segments_of(self, transcript: _runtime.Transcript) -> list[Segment]:
        return [
            Segment(round(x.start, 3), round(x.end, 3), self.text_of(x.tokens))
            for x in transcript.segments
        ]

    def language_of(self, transcript: _runtime.Transcript) -> str:
        """Its name, such as "english". It is empty if no speech was found."""
        names = [x for x, token in self._own["languages"].items() if token == transcript.language]
        words = [x for x in names if len(x) > 3 and x[0] != "<"] or names[-1:]
        return str(words[0]) if words else "" if self._own["languages"] else "english"
