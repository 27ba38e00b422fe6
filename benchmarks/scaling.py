"""Times compiling graphs of awkward shapes at n and 10n operators. It should take 10x, no more."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tables import parser_for, quieten, table, write_page
from torch import Tensor, nn

Shape = Callable[[int, Tensor, Tensor], object]
SHAPES: dict[str, Shape] = {}


def shape(function: Shape) -> Shape:
    SHAPES[function.__name__.replace("_", " ")] = function
    return function


@shape
def pointer_chasing(n: int, x: Tensor, p: Tensor) -> object:
    for _ in range(n):
        p = p[p]
    return p


@shape
def wide_concatenation(n: int, x: Tensor, p: Tensor) -> object:
    return torch.cat([x + i for i in range(n)])


@shape
def stack_of_slices(n: int, x: Tensor, p: Tensor) -> object:
    return torch.stack([x[i % 64, i // 64 % 64] for i in range(n)])


@shape
def growing_concatenation(n: int, x: Tensor, p: Tensor) -> object:
    y = x
    for _ in range(n):
        y = torch.cat([y, x])
    return y


@shape
def pointwise_chain(n: int, x: Tensor, p: Tensor) -> object:
    for _ in range(n):
        x = x.tanh() + x
    return x


@shape
def integer_stencil(n: int, x: Tensor, p: Tensor) -> object:
    for _ in range(n):
        p = p.roll(1) ^ p.flip(0)
    return p


@shape
def chain_of_views(n: int, x: Tensor, p: Tensor) -> object:
    for i in range(n):
        x = x.reshape(2 << i % 5, -1).t()
    return x


@shape
def writes_to_rows(n: int, x: Tensor, p: Tensor) -> object:
    y = x.clone()
    for i in range(n):
        y[i % 64] += x[0]
    return y


@shape
def many_results(n: int, x: Tensor, p: Tensor) -> object:
    return [x * i for i in range(n)]


@shape
def sum_of_lookups(n: int, x: Tensor, p: Tensor) -> object:
    return sum(x[(p + i) % 64] for i in range(n))


@shape
def checks_on_data(n: int, x: Tensor, p: Tensor) -> object:
    for _ in range(n):
        x = x[x.argmax(1)].softmax(1)
    return x


def compile_seconds(function: Shape, n: int) -> float:
    """Of the command alone, so that PyTorch's export is left out. The best of three."""

    class Model(nn.Module):
        def forward(self, x: Tensor, p: Tensor) -> object:
            return function(n, x, p)

    program = torch.export.export(Model(), (torch.randn(64, 64), torch.arange(64)))
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder, "m.pt2"))
        times = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run(["flambeau", "compile", "m.pt2", "-o", "m.flam"], cwd=folder, check=True)
            times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = parser_for(__doc__, "scaling")
    parser.add_argument("-n", type=int, default=100, help="the smaller number of steps")
    options = parser.parse_args()
    quieten()
    rows = [["Graph", f"{options.n} steps, s", f"{10 * options.n} steps, s", "Ratio"]]
    for name, function in SHAPES.items():
        small, large = (compile_seconds(function, n) for n in (options.n, 10 * options.n))
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}"])
        print(*rows[-1], flush=True)
    write_page(options.output, 2, [table(rows)])


if __name__ == "__main__":
    main()
