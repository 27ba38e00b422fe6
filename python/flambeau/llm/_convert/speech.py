"""What Whisper has beside its encoder and decoder: a spectrogram, and settings for decoding."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from flambeau._errors import UnsupportedError
from flambeau._runtime import Speech
from flambeau.llm._speech import SAMPLE_RATE


class Spectrogram(torch.nn.Module):
    """The log-mel frames of one window. The engine pads the audio, and scales the result."""

    filters: Tensor

    def __init__(self, folder: Path, model: Any) -> None:
        super().__init__()
        kind: Any = transformers.WhisperFeatureExtractor
        if (folder / "preprocessor_config.json").exists():
            extractor = kind.from_pretrained(folder)
        else:
            extractor = kind(feature_size=model.config.num_mel_bins)
        if extractor.dither or extractor.sampling_rate != SAMPLE_RATE:
            raise UnsupportedError("its audio is dithered, or not at 16 kHz")
        self.frame_samples, self.hop = extractor.n_fft, extractor.hop_length
        self.frames = 2 * model.config.max_source_positions
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T).float().contiguous())

    def example(self) -> Tensor:
        count = (self.frames - 1) * self.hop + self.frame_samples
        return torch.randn(count, generator=torch.Generator().manual_seed(0)) / 10

    def forward(self, samples: Tensor) -> Tensor:
        window = torch.hann_window(self.frame_samples)
        spectrum = torch.stft(
            samples, self.frame_samples, self.hop, window=window, center=False, return_complex=True
        )
        power = spectrum.real.square() + spectrum.imag.square()
        return (self.filters @ power).clamp(min=1e-10).log10()


def languages_of(model: Any) -> dict[str, int]:
    """The token for each of a language's names: "<|fr|>", "fr" and "french"."""
    tokens = getattr(model.generation_config, "lang_to_id", None) or {}
    codes = {name[2:-2]: token for name, token in tokens.items()}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    return {**tokens, **codes, **names}


def speech_asset(model: Any) -> str:
    """JSON of the languages, and of the language and task that transformers uses by default."""
    given, languages = model.generation_config.to_dict(), languages_of(model)
    language, task = given.get("language"), given.get("task")
    if language is None and task is None:
        forced = given.get("forced_decoder_ids") or getattr(
            model.config, "forced_decoder_ids", None
        )
        tokens = {token for _, token in forced or ()} - {None, given.get("no_timestamps_token_id")}
        tasks = given.get("task_to_id") or {}
        if tokens - {*languages.values(), *tasks.values()}:
            raise UnsupportedError(
                "its generation_config.json does not name the tokens that it forces"
            )
        language = next((name for name, token in languages.items() if token in tokens), None)
        task = next((name for name, token in tasks.items() if token in tokens), None)
    return json.dumps({"languages": languages, "language": language, "task": task})


def settings_of(model: Any, spectrogram: Spectrogram) -> Speech:
    given, speech = model.generation_config.to_dict(), Speech()

    def known(tokens: Any) -> list[int]:
        return sorted({token for token in tokens or () if 0 <= token < model.config.vocab_size})

    speech.frame_samples, speech.hop = spectrogram.frame_samples, spectrogram.hop
    speech.frames = spectrogram.frames
    speech.languages = known(languages_of(model).values())
    tasks = given.get("task_to_id") or {}
    if bool(speech.languages) != (len(known(tasks.values())) == 2):
        raise UnsupportedError("its generation_config.json needs both lang_to_id and task_to_id")
    speech.transcribe, speech.translate = tasks.get("transcribe", 0), tasks.get("translate", 0)
    speech.no_timestamps = max(known([given.get("no_timestamps_token_id") or 0]), default=0)
    speech.suppressed = known(given.get("suppress_tokens"))
    speech.suppressed_at_start = known(given.get("begin_suppress_tokens"))
    latest = given.get("max_initial_timestamp_index")
    speech.first_timestamps = model.config.vocab_size if latest is None else latest + 1
    return speech
