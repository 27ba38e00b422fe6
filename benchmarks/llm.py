"""Runs SmolLM2 beside llama.cpp in turns: speed, file size and perplexity; then memory."""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import flambeau
import llama_cpp
import numpy as np
import torch
import transformers
from flambeau.llm import LLM
from tables import heading, quieten, table
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
THREADS, PROMPT, NEW = 2, 512, 128
WIDTHS = {None: "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def tokens_per_second(llm: LLM, sequences: int = 1) -> tuple[float, float]:
    """Of the prompts, which are new each time, and of the tokens after the first of each."""
    prompts = np.random.default_rng().integers(100, 9999, (sequences, PROMPT)).tolist()
    options = {"stop_tokens": [], "speculate": False, "prefill_chunk": sequences * PROMPT}
    start = time.perf_counter()
    times = [time.perf_counter() for _ in llm.stream(prompts, NEW + 1, **options)]
    started = times[sequences - 1]
    return sequences * PROMPT / (started - start), sequences * NEW / (times[-1] - started)


def perplexity(llm: LLM, folder: Path) -> float:
    """Over the second half of each window, as llama.cpp does it, and on the same tokens."""
    # transformers splits digits otherwise than the tokenizer's own file says.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids, losses = tokenizer.encode(TEXT.read_text()).ids, []
    for start in range(0, len(ids) - PROMPT + 1, PROMPT):
        window, cache = ids[start : start + PROMPT], llm.new_cache(PROMPT)
        sequence, half = cache.add(), PROMPT // 2
        llm.forward(cache, {sequence: window[:half]})
        logits = torch.from_numpy(llm.forward(cache, {sequence: window[half:-1]}, every=True))
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[half + 1 :])))
    return float(torch.stack(losses).mean().exp())


def compare(folder: Path, quantize: str | None, rounds: int) -> list[str]:
    ours = flambeau.llm.compile(folder, quantize, threads=THREADS)
    theirs = llama_cpp.Peer(folder, WIDTHS[quantize], THREADS)
    tokens_per_second(ours)
    turns = [
        (tokens_per_second(ours), theirs.tokens_per_second(PROMPT, NEW)) for _ in range(rounds)
    ]
    row = [f"{quantize or 'bfloat16'} / {WIDTHS[quantize]}"]
    for phase in (0, 1):
        a, b = np.array(turns)[:, :, phase].T
        row.append(f"{median(a):.0f} / {median(b):.0f}, {median(a / b):.2f}x")
    with tempfile.NamedTemporaryFile() as file:
        ours.save(file.name)
        sizes = [path.stat().st_size / 1e6 for path in (Path(file.name), theirs.file)]
    scores = perplexity(ours, folder), theirs.perplexity(TEXT, PROMPT)
    return [*row, "{:.0f} / {:.0f}".format(*sizes), "{:.2f} / {:.2f}".format(*scores)]


def batching(folder: Path) -> str:
    llm = flambeau.llm.compile(folder, threads=THREADS)
    gain = median(tokens_per_second(llm, 8)[1] / tokens_per_second(llm)[1] for _ in range(3))
    return f"At bfloat16, eight sequences together decode {gain:.1f}x the tokens a second of one."


def windowed_memory() -> str:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 99}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.MistralConfig(**sizes, num_attention_heads=8, sliding_window=256)
        transformers.MistralForCausalLM(config).save_pretrained(folder)
        llm = flambeau.llm.compile(folder, threads=THREADS)
    pages = [
        int(Path("/proc/self/statm").read_text().split()[1])
        for _ in llm.stream([1], 10_000, stop_tokens=[])
    ]
    growth = (pages[-1] - pages[1000]) * resource.getpagesize() / 1e6
    return (
        f"From token 1,000 to token 10,000 of a small Mistral with a window of 256, memory grew by "
        f"{growth:.1f} MB. The keys and values of those tokens take 74 MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("docs/results/llm.md"))
    options = parser.parse_args()
    quieten()
    llama_cpp.build()
    folder = flambeau.llm._hub.find(MODEL, None).folder
    rows = [["Flambeau / llama.cpp", "Prefill, tokens/s", "Decode, tokens/s", "MB", "Perplexity"]]
    for quantize in WIDTHS:
        rows.append(compare(folder, quantize, options.rounds))
        print(*rows[-1], sep=" | ", flush=True)
    parts = [heading(THREADS), table(rows), batching(folder), windowed_memory()]
    options.output.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
