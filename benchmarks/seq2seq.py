"""Runs Whisper and Flan-T5 beside CTranslate2 in turns, greedily and at the same widths."""

import io
import subprocess
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from statistics import median

import ctranslate2
import flambeau
import numpy as np
import transformers
from figures import THREADS, seconds_of
from tables import parser_for, quieten, table, write_page

RATE = 16_000
WHISPER, T5 = "openai/whisper-tiny", "google/flan-t5-small"
WIDTHS = [(None, "float32"), ("int8", "int8"), ("w8a8", "int8")]
TEXT = (
    "The old man walked down to the river every morning, and watched the boats go by until the "
    "sun stood high. Then he went home, made a pot of tea, and wrote a long letter to his sister."
)

Run = Callable[[], list[int]]


def spoken(text: str) -> np.ndarray:
    data = subprocess.check_output(["espeak-ng", "--stdout", "-v", "en-us", text])
    with wave.open(io.BytesIO(data)) as file:
        samples, rate = np.frombuffer(file.readframes(10**8), np.int16) / 32768, file.getframerate()
    places = np.arange(0, len(samples), rate / RATE)
    return np.interp(places, np.arange(len(samples)), samples).astype(np.float32)


def converted(name: str, width: str) -> Path:
    folder = Path("build/ctranslate2", f"{name.replace('/', '-')}-{width}")
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization=width)
    return folder


def whisper(llm: flambeau.llm.LLM, folder: Path, width: str) -> tuple[Run, Run]:
    """Each from the samples on."""
    peer = ctranslate2.models.Whisper(str(folder), compute_type=width, intra_threads=THREADS)
    extractor, samples = transformers.AutoFeatureExtractor.from_pretrained(WHISPER), spoken(TEXT)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def theirs() -> list[int]:
        features = extractor(samples, sampling_rate=RATE).input_features
        view = ctranslate2.StorageView.from_array(np.ascontiguousarray(features))
        return peer.generate(view, [prompt], beam_size=1)[0].sequences_ids[0]

    return lambda: llm.transcribe(samples, "en", as_ids=True), theirs


def t5(llm: flambeau.llm.LLM, folder: Path, width: str) -> tuple[Run, Run]:
    """Each makes 48 tokens."""
    peer = ctranslate2.Translator(str(folder), compute_type=width, intra_threads=THREADS)
    tokenizer, ids = (
        transformers.AutoTokenizer.from_pretrained(T5),
        llm.encode(f"Translate to German: {TEXT}"),
    )
    source, lengths = (
        tokenizer.convert_ids_to_tokens(ids),
        {"min_decoding_length": 48, "max_decoding_length": 48},
    )

    def theirs() -> list[int]:
        (result,) = peer.translate_batch([source], beam_size=1, **lengths)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    never_ends = {tokenizer.eos_token_id: -np.inf}
    return lambda: llm.generate(ids, 48, logit_bias=never_ends, speculate=False), theirs


def seconds(run: Run) -> float:
    time.sleep(0.3)  # The other engine's threads spin for a while.
    return seconds_of(run)


def compare(name: str, quantize: str | None, width: str, rounds: int) -> list[str]:
    llm, folder = flambeau.llm.compile(name, quantize, threads=THREADS), converted(name, width)
    runs = (whisper if name == WHISPER else t5)(llm, folder, width)
    tokens = [run() for run in runs]
    ours, theirs = np.array([list(map(seconds, runs)) for _ in range(rounds)]).T
    with tempfile.NamedTemporaryFile() as file:
        llm.save(file.name)
        sizes = [path.stat().st_size / 1e6 for path in (Path(file.name), folder / "model.bin")]
    return [
        f"{name.partition('/')[2]}, {quantize or 'float32'} / {width}",
        f"{median(ours) * 1e3:.0f} / {median(theirs) * 1e3:.0f}",
        f"{median(theirs / ours):.2f}x",
        "{} / {}".format(*map(len, tokens)) + (", equal" if tokens[0] == tokens[1] else ""),
        "{:.0f} / {:.0f}".format(*sizes),
    ]


def main() -> None:
    parser = parser_for(__doc__, "seq2seq")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    quieten()
    rows = [["Flambeau / CTranslate2", "ms", "Speed-up", "Tokens", "MB"]]
    for name in (WHISPER, T5):
        for quantize, width in WIDTHS:
            rows.append(compare(name, quantize, width, options.rounds))
            print(*rows[-1], sep=" | ", flush=True)
    write_page(options.output, THREADS, [table(rows)])


if __name__ == "__main__":
    main()
