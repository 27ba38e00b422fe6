"""Times Flambeau on an NVIDIA card beside eager PyTorch and Inductor, and measures each precision.

It runs from the bundle that scripts/gpu-bundle makes.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import flambeau
import torch
from models import MODELS
from tables import quieten, table
from torch.utils._pytree import tree_leaves

TOLERANCE = 1e-4  # Of each output's largest magnitude.
TURN_SECONDS, ROUNDS = 0.05, 5
Call = Callable[[], object]


class Product(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(calls: list[Call]) -> list[float]:
    """The median milliseconds of each, in turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            seconds_of(call)
            end = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < end:
                own.append(seconds_of(call) * 1e3)
    return [median(own) for own in times]


def matmuls(size: int, target: str, device: str) -> Iterator[list[str]]:
    yield [f"{size}-square matmul", "ms", "Largest error over mean magnitude", "PyTorch, ms"]
    a, b = torch.randn(2, size, size)
    program = torch.export.export(Product(), (a.clone(), b.clone()))
    a, b = a.to(device), b.to(device)
    exact = a.double() @ b.double()
    for policy in ("highest", "high", "medium"):
        torch.set_float32_matmul_precision(policy)
        model = flambeau.compile(program, target=target, precision=policy)
        error = (model(a, b) - exact).abs().max() / exact.abs().mean()
        ours, theirs = race([partial(model, a, b), partial(torch.matmul, a, b)])
        yield [policy, f"{ours:.3g}", f"{error:.1e}", f"{theirs:.3g}"]
    torch.set_float32_matmul_precision("highest")


def model_row(name: str, target: str, device: str) -> list[str]:
    module, inputs = MODELS[name]()
    expected = tree_leaves(module.eval()(*inputs))
    model = flambeau.compile(module, inputs, target=target)
    eager, inputs = copy.deepcopy(module).to(device), [x.to(device) for x in inputs]
    for ours, theirs in zip(tree_leaves(model(*inputs)), expected, strict=True):
        if not (ours.cpu() - theirs).abs().max() <= TOLERANCE * theirs.abs().max():
            return [name, "wrong", "", "", ""]
    times = race([partial(each, *inputs) for each in (model, eager, torch.compile(eager))])
    return [name, *(f"{each:.3g}" for each in times), f"{min(times[1:]) / times[0]:.2f}x"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--size", type=int, default=10240, help="of the matmul")
    parser.add_argument("--target", choices=["cuda", "opencl"], default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu.md"))
    options = parser.parse_args()
    device = "cuda" if options.target == "cuda" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no NVIDIA card")
    quieten()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    card = torch.cuda.get_device_name() if device == "cuda" else "OpenCL"
    head = f"Written by `benchmarks/gpu.py` on {card}, with torch {torch.__version__}."
    precisions = table(list(matmuls(options.size, options.target, device)))
    print(precisions, flush=True)
    rows = [["Model", "flambeau, ms", "eager, ms", "inductor, ms", "Against the faster peer"]]
    for name in options.models:
        rows.append(model_row(name, options.target, device))
        print(*rows[-1], flush=True)
    options.output.write_text("\n\n".join([head, precisions, table(rows)]) + "\n")


if __name__ == "__main__":
    main()
