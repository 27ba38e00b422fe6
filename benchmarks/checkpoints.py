"""Compiles random bfloat16 checkpoints of Llama 3.2 3B's shape to int4, and watches the memory.

The times include calibrating. It needs 9 GB of disk in build/.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from tables import parser_for, quieten, table, write_page

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
COMPILE = (
    "import flambeau, sys; print(flambeau.llm.compile(sys.argv[1], 'int4').generate([1, 2], 4))"
)


def write_checkpoint(folder: Path, layers: int) -> int:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers)
        )
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    model.tie_weights()
    noise = (0.02 * torch.randn(500_000_000)).bfloat16()
    for position, weight in enumerate(model.parameters()):  # No two are equal.
        weight.view(-1).copy_(noise[position:][: weight.numel()] + (weight.ndim == 1))
    model.save_pretrained(folder, max_shard_size="4GB")
    return model.num_parameters()


def measure(layers: int) -> list[str]:
    """Files in memory count as anonymous too."""
    with tempfile.TemporaryDirectory(dir="build") as work:
        parameters = write_checkpoint(Path(work, "model"), layers)
        environment = {**os.environ, "FLAMBEAU_CACHE": f"{work}/cache"}
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(
            [sys.executable, "-c", COMPILE, f"{work}/model"], env=environment
        ) as child:
            while child.poll() is None:
                status = Path(f"/proc/{child.pid}/status").read_text()
                peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
                time.sleep(0.02)
        assert child.returncode == 0
        (file,) = Path(work).glob("cache/*/model.flam")
        sizes = peak * 1024, file.stat().st_size
    return [
        f"{parameters / 1e9:.1f}B",
        *(f"{size / 1e9:.2f}" for size in sizes),
        f"{time.perf_counter() - start:.0f}",
    ]


def main() -> None:
    parser = parser_for(__doc__, "checkpoints")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 12])
    options = parser.parse_args()
    quieten()
    transformers.logging.disable_progress_bar()
    rows = [["Parameters", "Peak anonymous memory, GB", "File, GB", "Seconds"]]
    for layers in options.layers:
        rows.append(measure(layers))
        print(*rows[-1], sep=" | ", flush=True)
    write_page(options.output, os.cpu_count(), [table(rows)])


if __name__ == "__main__":
    main()
