"""Races models with recurrent layers against llama.cpp, and times the turns of a chat."""

import time
from pathlib import Path
from statistics import median

import flambeau
import llama_cpp
import numpy as np
import torch
import transformers
from llm import FOUR_BITS, MODEL, THREADS, compare
from tables import parser_for, quieten, table, write_page

LINEAR, FULL = "linear_attention", "full_attention"
QWEN = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "head_dim": 256}
QWEN |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 248_320}
QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
GRANITE = {"hidden_size": 768, "shared_intermediate_size": 2048, "intermediate_size": 2048}
GRANITE |= {"num_hidden_layers": 32, "layer_types": ([LINEAR] * 7 + [FULL]) * 4}
GRANITE |= {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 100_352}
GRANITE |= {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128}
GRANITE |= {"num_local_experts": 0, "num_experts_per_tok": 0}
MODELS = {"Qwen3.5-0.8B": ("qwen3_5_text", QWEN), "Granite-H-350M": ("granitemoehybrid", GRANITE)}
TURN, TURNS = 300, 5


def checkpoint(name: str) -> Path:
    folder, (family, sizes) = llama_cpp.HOME / name, MODELS[name]
    if not (folder / "tokenizer.json").exists():
        config = transformers.AutoConfig.for_model(family, **sizes, tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        if family == "granitemoehybrid":  # llama.cpp knows its layers only by their older names.
            text = (folder / "config.json").read_text()
            (folder / "config.json").write_text(
                text.replace(LINEAR, "mamba").replace(FULL, "attention")
            )
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def last_turn_over_first(folder: Path, rounds: int) -> str:
    llm, ratios = flambeau.llm.compile(folder, "w8a8", threads=THREADS), []
    for _ in range(rounds):
        chat, seconds = [], []
        for _ in range(TURNS):
            chat += np.random.default_rng().integers(100, 9999, TURN).tolist()
            start, reply = time.perf_counter(), llm.stream(chat, 16, stop_tokens=[])
            first = next(reply)
            seconds.append(time.perf_counter() - start)
            chat += [first, *reply]
        ratios.append(seconds[-1] / seconds[0])
    return f"{median(ratios):.2f}x for {folder.name}"


def main() -> None:
    parser = parser_for(__doc__, "hybrids")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    quieten()
    llama_cpp.build()
    rows = [["Model and prompt", "Flambeau / llama.cpp", "Prefill, tokens/s", "Decode, tokens/s"]]
    llama_cpp.converted(checkpoint("Qwen3.5-0.8B"), "--no-mtp")  # It has no layers that draft.
    for name in MODELS:
        for form, kinds in ("w8a8", ("Q8_0",)), ("w4a8", FOUR_BITS):
            rows += compare(checkpoint(name), 256, [form], kinds, options.rounds)
    turns = [last_turn_over_first(checkpoint(name), options.rounds) for name in MODELS]
    text = (
        f"The weights are random, and each figure is the median of {options.rounds} rounds. In a "
        f"chat whose turns have {TURN} tokens, the time to the first token of turn {TURNS}, over "
        f"that of the first turn, is {' and '.join(turns)}."
    )
    write_page(options.output, THREADS, [table(rows), text])


if __name__ == "__main__":
    main()
