"""Whisper, against transformers."""

import io
import subprocess
import wave

import flambeau
import numpy as np
import pytest
import torch
import transformers
from support import TARGET

RATE = 16_000
END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = range(256, 263)


def transformers_tokens(model, extractor, samples, **options):
    is_long = len(samples) > extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **padding)
    return model.generate(features.input_features, return_timestamps=is_long, **options)[0].tolist()


def test_a_tiny_whisper_gives_transformers_tokens_for_audio_of_any_length(tmp_path):
    torch.manual_seed(0)
    tokens = {
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
        "bos_token_id": END,
    }
    config = transformers.WhisperConfig(
        **{"vocab_size": NO_TIMESTAMPS + 52, "d_model": 48, "num_mel_bins": 20, "init_std": 0.3},
        **{"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
        **{"max_source_positions": 50, "max_target_positions": 24, **tokens},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(0, 256, 2), *range(START, NO_TIMESTAMPS)],
        begin_suppress_tokens=[END, *range(100)],
        **{"max_initial_timestamp_index": 5, "max_length": 24, "is_multilingual": True, **tokens},
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    model.save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)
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
