"""Runs published ONNX files through `flambeau.onnx` and through ONNX Runtime."""

import functools
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from types import ModuleType

import flambeau.onnx
import numpy as np
import onnxruntime
import tokenizers
from engines import Call
from huggingface_hub import hf_hub_download as download
from llm import TEXT, THREADS
from race import race, speed_over
from tables import averages, parser_for, quieten, table, write_page

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ɐ smˈɔːl mˈɑːdəl spˈiːks wˈʌn ʃˈɔːɹt sˈɛntəns."  # noqa: RUF001
Case = tuple[str, dict[str, np.ndarray]]


def minilm(file: str) -> Case:
    ids = np.array([tokenizers.Tokenizer.from_pretrained(MINILM).encode(TEXT.read_text()).ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return download(MINILM, f"onnx/{file}"), feeds


def piper() -> Case:
    codes = json.loads(Path(download(PIPER, f"{VOICE}.json")).read_bytes())["phoneme_id_map"]
    ids = np.array([[codes[x][0] for x in "_".join(f"^{PHONEMES}$")]])
    without_noise = np.float32([0, 1, 0])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": without_noise}
    return download(PIPER, VOICE), feeds


def kokoro(file: str) -> Case:
    codes = json.loads(Path(download(KOKORO, "tokenizer.json")).read_bytes())["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    ids = np.array([[codes[x] for x in f"${PHONEMES}$"]])
    feeds = {"input_ids": ids, "style": style, "speed": np.float32([1])}
    return download(KOKORO, f"onnx/{file}"), feeds


CASES = {
    "MiniLM": functools.partial(minilm, "model.onnx"),
    "MiniLM, quantised": functools.partial(minilm, "model_quantized.onnx"),
    "Piper": piper,
    "Kokoro": functools.partial(kokoro, "model.onnx"),
    "Kokoro, quantised": functools.partial(kokoro, "model_quantized.onnx"),
}


def build(engine: ModuleType, path: str, feeds: dict) -> tuple[Call, tuple[float, np.ndarray]]:
    options = engine.SessionOptions()
    options.intra_op_num_threads, start = THREADS, time.perf_counter()
    call = functools.partial(engine.InferenceSession(path, options).run, None, feeds)
    return call, (time.perf_counter() - start, call()[0])


def main() -> None:
    parser = parser_for(__doc__, "onnx")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    quieten()
    onnxruntime.disable_telemetry_events()
    rows = [["Model", "Compiling, s", "Flambeau, ms", "ONNX Runtime, ms", "Speed", "Distance"]]
    speeds = []
    for name, case in CASES.items():
        engines = {"ours": flambeau.onnx, "theirs": onnxruntime}
        builds = {key: functools.partial(build, x, *case()) for key, x in engines.items()}
        with tempfile.TemporaryDirectory() as os.environ["FLAMBEAU_CACHE"]:
            turns, found = race(builds, THREADS, options.rounds)
        (seconds, ours), (_, theirs) = found["ours"], found["theirs"]
        speeds.append(speed_over(turns["ours"], turns["theirs"]))
        times = (f"{1000 * median(x):.1f}" for x in turns.values())
        is_comparable = not name.startswith("Kokoro")
        distance = is_comparable and np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        shown = f"{distance:.0e}" if is_comparable else ""
        rows.append([name, f"{seconds:.1f}", *times, f"{speeds[-1]:.2f}x", shown])
    text = (
        f"The speed is {averages(speeds)}. "
        "The distance is between the two outputs, relative to their norm. "
        "Kokoro's waveform [depends on rounding](../onnx.md#where-answers-differ), so it has none."
    )
    write_page(options.output, THREADS, [table(rows), text])


if __name__ == "__main__":
    main()
