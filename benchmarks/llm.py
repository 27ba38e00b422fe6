"""Races language models against llama.cpp, in turns; then times sampling, and watches memory."""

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
from tables import parser_for, quieten, table, write_page

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
THREADS, NEW = 2, 32
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
FOUR_BITS = "Q4_0", "Q4_K_M"


def checkpoint(name: str, **sizes: int) -> Path:
    """Random weights, with SmolLM2's tokenizer, and its sizes unless others are given."""
    folder = llama_cpp.HOME / name
    if not (folder / "tokenizer.json").exists():
        config = transformers.AutoConfig.from_pretrained(MODEL, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def tokens_per_second(llm: LLM, prompt: int) -> tuple[float, float]:
    """Of a prompt that is new each time, and of the tokens after the first."""
    ids, start = np.random.default_rng().integers(100, 9999, prompt).tolist(), time.perf_counter()
    times = [time.perf_counter() for _ in llm.stream(ids, NEW + 1, stop_tokens=[], speculate=False)]
    return prompt / (times[0] - start), NEW / (times[-1] - times[0])


def compare(
    folder: Path, prompt: int, forms: list[str], kinds: tuple[str, ...], rounds: int, **options: str
) -> list[list[str]]:
    """A row for each of our forms, against the fastest of llama.cpp's kinds in each round."""
    ours = [flambeau.llm.compile(folder, form, threads=THREADS, **options) for form in forms]
    theirs = [llama_cpp.Peer(folder, kind, THREADS) for kind in kinds]
    for llm in ours:
        tokens_per_second(llm, 16)
    turns = np.array(
        [
            [tokens_per_second(llm, prompt) for llm in ours]
            + [peer.tokens_per_second(prompt, NEW) for peer in theirs]
            for _ in range(rounds)
        ]
    )
    best, rows = turns[:, len(ours) :].max(1), []
    for i, form in enumerate(forms):
        label = f"{form}{', int8 cache' if options else ''} / {', '.join(kinds)}"
        pairs = zip(turns[:, i].T, best.T, strict=True)
        cells = [f"{median(a):.0f} / {median(b):.0f}, {median(a / b):.2f}x" for a, b in pairs]
        rows.append([f"{folder.name}, {prompt:,} tokens", label, *cells])
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def sampling(rounds: int) -> str:
    clients, steps = 32, 8
    llm = flambeau.llm.compile(checkpoint("wide", vocab_size=150_000), "int8", threads=THREADS)

    def seconds(**options: float) -> float:
        prompts = np.random.default_rng().integers(100, 9999, (clients, 4)).tolist()
        replies = llm.stream(prompts, steps + 1, stop_tokens=[], speculate=False, **options)
        return median(np.diff([time.perf_counter() for _ in replies][clients - 1 :: clients]))

    turns = [
        (seconds(), seconds(temperature=1), seconds(temperature=1, top_p=0.9))
        for _ in range(4 * rounds)
    ]
    greedy, plain, nucleus = np.array(turns).T
    return (
        f"With {clients} clients, SmolLM2's layers at int8 and a vocabulary of 150,000, a greedy "
        f"step takes {median(greedy) * 1e3:.0f} ms. At a temperature of 1 it takes "
        f"{median(plain / greedy):.2f}x as long, and with a top_p of 0.9, "
        f"{median(nucleus / greedy):.2f}x."
    )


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
    parser = parser_for(__doc__, "llm")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    quieten()
    llama_cpp.build()
    large, small, rounds = checkpoint("1B", **LARGE), checkpoint("135M"), options.rounds
    rows = [
        ["Model and prompt", "Flambeau / llama.cpp", "Prefill, tokens/s", "Decode, tokens/s"],
        *compare(large, 256, ["int4", "w4a8"], FOUR_BITS, rounds),
        *compare(large, 256, ["int8", "w8a8"], ("Q8_0",), rounds),
        *compare(small, 4096, ["int8"], ("Q8_0",), rounds, cache_dtype="int8"),
    ]
    method = (
        "The weights are random. 1B has the layers of Llama 3.2 1B, and 135M those of SmolLM2. "
        f"Decoding is timed for {NEW} tokens after the prompt. Each figure is the median of "
        f"{rounds} rounds, and llama.cpp's is that of its fastest type in the round."
    )
    parts = [method, table(rows), sampling(rounds), windowed_memory()]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
