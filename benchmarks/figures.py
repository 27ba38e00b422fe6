"""Measures what is promised beside speed: dynamic sizes, GEMM, compiling, memory and exact bits."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import flambeau
import numpy as np
import torch
import transformers
from limits import Limits
from models import HELD_OUT, MODELS, language
from tables import file_bytes, parser_for, quieten, table, write_page
from torch import nn
from torch.export import Dim

THREADS = 2
Rows = Iterator[list[str]]

# Each engine runs in a process that holds only it and NumPy.
RUN = """
import sys, numpy
inputs = list(numpy.load(sys.argv[2]).values())
if sys.argv[1].endswith(".flam"):
    import flambeau
    model = flambeau.load(sys.argv[1], threads=2)
    call = lambda: model(*inputs)
else:
    import onnxruntime
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(sys.argv[1], settings)
    call = lambda: session.run(None, {p.name: x for p, x in zip(session.get_inputs(), inputs)})
for _ in range(3):
    call()
"""


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_ratio(
    first: Callable[[], object], second: Callable[[], object], rounds: int = 21
) -> float:
    first(), second()
    return median(seconds_of(first) / seconds_of(second) for _ in range(rounds))


def cost_of(*command: object) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    timed = ["time", "--format=%e %M", *map(str, command)]
    report = subprocess.run(timed, check=True, capture_output=True, text=True).stderr
    seconds, kilobytes = report.split()[-2:]
    return float(seconds), int(kilobytes) * 1.024e-3


def load_milliseconds(file: Path) -> float:
    report = subprocess.check_output(["flambeau", "bench", file, "--seconds", "0"], text=True)
    return float(re.findall(r"load +(\S+)", report)[0])


def dynamic_sizes() -> Rows:
    yield ["BERT-base, length", "Time with dynamic batch and length, over the exact size's"]
    module, example = language("google-bert/bert-base-uncased", 2, 16)
    sizes = [{0: Dim.AUTO, 1: Dim.AUTO}] * 2
    dynamic = flambeau.compile(module.eval(), example, None, sizes, threads=THREADS)
    for length in (7, 77, 384):
        inputs = torch.randint(999, 9999, (1, length)), torch.ones(1, length, dtype=torch.int64)
        exact = flambeau.compile(module, inputs, threads=THREADS)
        ratio = time_ratio(partial(dynamic, *inputs), partial(exact, *inputs))
        yield [str(length), f"{ratio:.3f}"]


def gemm() -> Rows:
    yield ["Rows, through 453 MB of weights", "Limit", "Share of it"]
    shapes = [(768, 3072), (3072, 768)] * 24
    module = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes))
    for layer in module.parameters():
        nn.init.normal_(layer, std=layer.shape[1] ** -0.5)
    weights, limits = sum(a * b for a, b in shapes), Limits(THREADS)
    for rows in (1, 128, 512):
        x = torch.randn(rows, 768)
        ours = partial(flambeau.compile(module, (x,), threads=THREADS), x)
        limit = limits.reads(weights) if rows == 1 else limits.multiply_adds(rows * weights)
        name = "read bandwidth" if rows == 1 else "FMA"
        yield [str(rows), name, f"{time_ratio(limit, ours):.0%}"]


def depth() -> Rows:
    yield ["Layers of a 128-wide BERT", "Seconds to compile"]
    for layers in (12, 120):
        config = transformers.BertConfig(
            hidden_size=128, num_attention_heads=2, intermediate_size=512, num_hidden_layers=layers
        )
        config.return_dict = False
        ids = torch.ones(1, 64, dtype=torch.int64)
        program = torch.export.export(transformers.BertModel(config).eval(), (ids,))
        yield [str(layers), f"{seconds_of(partial(flambeau.compile, program)):.2f}"]


def footprints() -> Rows:
    yield ["Model", "Weights, MB", "Compile, s", "Compile, MB", "Load, ms", "Run, MB", "ORT, MB"]
    for name, make in MODELS.items():
        module, inputs = make()
        with tempfile.TemporaryDirectory() as folder:
            pt2, flam, onnx, npz = (Path(folder, f"m.{e}") for e in ("pt2", "flam", "onnx", "npz"))
            program = torch.export.export(module.eval(), inputs)
            torch.export.save(program, pt2)
            torch.onnx.export(program, f=onnx, verbose=False)
            np.savez(npz, *(x.numpy() for x in inputs))
            seconds, peak = cost_of("flambeau", "compile", pt2, "-o", flam)
            load = min(load_milliseconds(flam) for _ in range(5))
            ours, theirs = (cost_of(sys.executable, "-c", RUN, f, npz)[1] for f in (flam, onnx))
        weights = sum(weight.nbytes for weight in module.parameters()) / 1e6
        row = f"{weights:.0f} {seconds:.1f} {peak:.0f} {load:.1f} {ours:.0f} {theirs:.0f}"
        yield [name, *row.split()]


def small_files() -> Rows:
    yield ["Model", "File, MB", 'With `prefer="size"`, MB', "Its speed, over the default's"]
    for name in ("resnet18", "resnet50"):
        module, inputs = (MODELS | HELD_OUT)[name]()
        calls, sizes = [], []
        for prefer in ("speed", "size"):
            model = flambeau.compile(module.eval(), inputs, threads=THREADS, prefer=prefer)
            calls.append(partial(model, *inputs))
            sizes.append(f"{file_bytes(model) / 1e6:.0f}")
        yield [name, *sizes, f"{time_ratio(*calls, rounds=101):.2f}x"]


def exact_bits() -> Rows:
    yield ["Model", "Same bits at 1, 2, 3 and 8 threads", "Same bits alone and in a batch"]
    for name, make in MODELS.items():
        module, inputs = make()
        rows = tuple(x[:1] for x in inputs)
        batch = tuple(torch.cat([x.flip(-1), x]) for x in rows)
        with tempfile.NamedTemporaryFile() as file:
            flambeau.compile(module.eval(), rows).save(file.name)
            alone = [flambeau.load(file.name, threads)(*rows) for threads in (1, 2, 3, 8)]
        results = [*alone, flambeau.compile(module, batch)(*batch)]
        first, *others, together = (y[0] if isinstance(y, tuple) else y for y in results)
        same = all(torch.equal(first, y) for y in others), torch.equal(first, together[1:])
        yield [name, *("yes" if each else "no" for each in same)]


FIGURES = {
    figure.__name__: figure
    for figure in (dynamic_sizes, gemm, depth, footprints, small_files, exact_bits)
}


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__, "figures")
    parser.add_argument("--only", nargs="+", choices=FIGURES, default=list(FIGURES))
    options = parser.parse_args()
    quieten()
    parts = []
    for name in options.only:
        parts.append(table(list(FIGURES[name]())))
        print(parts[-1], flush=True)
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
