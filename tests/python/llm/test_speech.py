"""Whisper, against transformers."""

import io
import subprocess
import wave

import av
import flambeau
import numpy as np
import pytest
import transformers
from flambeau.llm._speech import samples_of
from support import TARGET
from support.speech import END, NO_TIMESTAMPS, save_tiny_whisper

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


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.flac", "flac", 44_100),
        ("a.mp3", "mp3", 22_050),
        ("a.webm", "libopus", 48_000),
        ("a.m4a", "aac", 8000),
    ],
)
def test_a_file_of_any_common_format_becomes_the_same_samples(name, codec, rate, tmp_path):
    def tone(rate):
        return np.sin(np.arange(rate) * (2 * np.pi * 440 / rate), dtype=np.float32) / 2

    with av.open(tmp_path / name, "w") as file:
        stream = file.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([tone(rate)] * 2), "fltp", "stereo")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    samples, data = samples_of(tmp_path / name), (tmp_path / name).read_bytes()
    if codec == "mp3":  # Two files that were joined.
        assert len(samples_of(data + data + bytes(999))) == pytest.approx(2 * RATE, rel=0.1)
    if codec == "flac":  # A recording that was cut short.
        assert RATE / 4 < len(samples_of(data[: len(data) * 4 // 5])) < RATE
    assert len(samples) == pytest.approx(RATE, rel=0.2)
    spectrum = np.abs(np.fft.rfft(samples[RATE // 4 :][: RATE // 2])) / (RATE // 4)
    assert (2 * spectrum.argmax(), spectrum.max()) == (440, pytest.approx(0.5, rel=0.1))


def test_segments_have_transformers_times_and_tokens(whisper):
    model, extractor = whisper.model
    samples = np.random.default_rng(0).standard_normal(3 * RATE).astype(np.float32) / 4
    features = extractor(
        samples, sampling_rate=RATE, return_tensors="pt", truncation=False, padding="longest"
    )
    (theirs,) = model.generate(
        features.input_features, return_timestamps=True, return_segments=True
    )["segments"]
    words = [[x for x in each["tokens"].tolist() if x < END] for each in theirs]
    expected = [
        (float(x["start"]), whisper.llm.transcriber.text_of(own))
        for x, own in zip(theirs, words, strict=True)
        if own
    ]
    ours = whisper.llm.transcribe(samples, timestamps=True)
    assert [(x.start, x.text) for x in ours] == [
        (pytest.approx(t, abs=0.11), text) for t, text in expected
    ]
    assert all(0 <= x.start <= x.end <= 3 for x in ours)


def test_a_window_that_the_model_finds_silent_has_no_words(tmp_path):
    model, _ = save_tiny_whisper(tmp_path)
    # The token before the one for no timestamps means "no speech". Here it is always the likeliest.
    model.model.decoder.layer_norm.weight[0], model.model.decoder.layer_norm.bias[0] = 0, 1
    model.proj_out.weight[NO_TIMESTAMPS - 1, 0] = 30
    model.save_pretrained(tmp_path)
    assert flambeau.llm.compile(tmp_path).transcribe(np.zeros(3 * RATE), as_ids=True) == []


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
    hiss = np.random.default_rng(0).standard_normal(5 * RATE) / 1000
    assert llm.transcribe(np.zeros(40 * RATE)) == llm.transcribe(hiss) == ""
    assert "Zorblat" in llm.transcribe(
        spoken("My name is Zorblat.", "en-us"), prompt="Zorblat is here."
    )
