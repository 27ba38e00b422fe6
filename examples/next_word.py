"""Exports GPT-2, compiles it with the command line, and asks it and PyTorch for the next word."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import flambeau
import torch
import transformers
from torch.export import Dim

NAME = "openai-community/gpt2"
TEXT = "The Eiffel Tower was finished in 1889, and it still stands in the middle of the city of"


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).logits


def compiled(module: torch.nn.Module) -> flambeau.Model:
    sizes = {"ids": {0: Dim("batch"), 1: Dim("length", max=1024)}}
    program = torch.export.export(
        module, (torch.ones(2, 8, dtype=torch.int64),), dynamic_shapes=sizes
    )
    command = Path(sys.executable).with_name("flambeau")
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, f"{folder}/gpt2.pt2")
        start = time.perf_counter()
        subprocess.run([command, "compile", "gpt2.pt2", "-o", "gpt2.flam"], cwd=folder, check=True)
        print(f"Compiled {NAME}, for any batch and length, in {time.perf_counter() - start:.1f} s")
        return flambeau.load(f"{folder}/gpt2.flam")


def milliseconds(model: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        model(ids)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@torch.no_grad()
def main(text: str) -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(text, return_tensors="pt").input_ids
    eager = Logits().eval()
    native = compiled(eager)
    print(f"\n{text} ...\n")
    for name, model in ("Flambeau", native), ("PyTorch", eager):
        chances, words = model(ids)[0, -1].softmax(-1).topk(3)
        guesses = [f"{tokenizer.decode(w)!r} {c:.1%}" for w, c in zip(words, chances, strict=True)]
        print(f"{name:9}{milliseconds(model, ids):7.1f} ms   {', '.join(guesses)}")
    expected = eager(ids)
    error = (native(ids) - expected).abs().max() / expected.abs().max()
    print(f"\nThe logits differ by at most {error:.1e} of the largest.")
    if not error <= 1e-4:
        sys.exit("That is too much.")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or TEXT)
