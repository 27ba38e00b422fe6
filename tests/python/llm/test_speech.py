"""Whisper, against transformers."""

import io
import subprocess
import wave

import flambeau
import numpy as np
import pytest
import transformers
from support import TARGET
from support.speech import (
    save_tiny_whisper,
)

RATE = 16_000


def transformers_tokens(model, extractor, samples, **options):
    is_long = len(samples) > extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **padding)
    return model.generate(features.input_features, return_timestamps=is_long, **options)[0].tolist()


def test_a_tiny_whisper_gives_transformers_tokens_for_audio_of_any_length(tmp_path):
    model, extractor = save_tiny_whisper(tmp_path)
    llm = flambeau.llm.compile(tmp_path, target=TARGET, threads=2)

    noise = np.random.default_rng(0).standard_normal(5 * RATE).astype(np.float32)
    audio = noise * np.sin(np.arange(len(noise)) / 999, dtype=np.float32) ** 8
    for samples in (
        audio[:1],
        audio[:9000],
        np.zeros(RATE, np.float32),
        audio[: RATE + 777],
        audio,
    ):
        for options in ({}, {"task": "transcribe"}, {"task": "translate", "language": "French"}):
            expected = transformers_tokens(model, extractor, samples, **options)
            assert llm.transcribe(samples, **options, as_ids=True) == expected
    assert llm.statistics()["free_pages"] == llm.statistics()["pages"]

    for bad, message in (
        (lambda: llm.transcribe(np.zeros((2, 99))), r"one channel .* \[2, 99\]"),
        (lambda: llm.transcribe(np.zeros(99, np.int16)), "float samples"),
        (lambda: llm.transcribe([np.nan]), "not finite"),
        (lambda: llm.transcribe(audio, "Klingon"), "klingon"),
        (lambda: llm.transcribe(audio, task="sing"), "task"),
        (lambda: llm.generate([1]), "takes speech"),
    ):
        with pytest.raises(flambeau.InputError, match=message):
            bad()


def test_a_model_of_text_takes_no_speech(tiny):
    with pytest.raises(flambeau.InputError, match="takes no speech"):
        tiny.llm.transcribe(np.zeros(9, np.float32))


def spoken(text, voice):
    with wave.open(
        io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", "-v", voice, text]))
    ) as file:
        samples, rate = np.frombuffer(file.readframes(10**8), np.int16) / 32768, file.getframerate()
    return np.interp(
        np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples
    ).astype(np.float32)


@pytest.mark.slow
def test_whisper_tiny_gives_transformers_tokens():
    name = "openai/whisper-tiny"
    llm, processor = (
        flambeau.llm.compile(name, target=TARGET),
        transformers.AutoProcessor.from_pretrained(name),
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    days = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
    story = " ".join(
        f"On {day} the old man walked down to the river, and watched {n} boats go by."
        for n, day in enumerate(days * 2, 2)
    )
    french = spoken("Bonjour, je voudrais un café et un verre d'eau.", "fr")
    for samples, options in (
        (spoken("The weather is very nice today.", "en-us"), {}),
        (spoken(story, "en-us"), {}),
        (french, {}),
        (french, {"language": "fr", "task": "translate"}),
    ):
        expected = transformers_tokens(model, processor.feature_extractor, samples, **options)
        assert llm.transcribe(samples, **options, as_ids=True) == expected
        assert llm.transcribe(samples, **options) == processor.decode(
            expected, skip_special_tokens=True
        )
