"""Times each operator of PyTorch's own tests beside eager PyTorch, on enlarged samples."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import flambeau
import torch
from tables import averages, parser_for, quieten, table, write_page
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

THREADS, ELEMENTS, SLOW = 2, 1 << 18, 0.5
MOST_SAMPLES, MOST_WORK = 8, 1 << 26


class Sample(torch.nn.Module):
    """A call whose tensors have every axis longer by one factor, and elements in the same range."""

    def __init__(self, op: Any, sample: Any) -> None:
        super().__init__()
        self.op = op
        self.leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = list(filter(torch.is_tensor, self.leaves))
        largest = max(tensors, key=torch.numel)
        factor = (ELEMENTS / largest.numel()) ** (1 / sum(size > 1 for size in largest.shape))
        self.inputs = tuple(enlarged(x, round(factor)) for x in tensors)

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = self.tree.unflatten(leaves)
        return self.op.op(first, *args, **kwargs)


def enlarged(x: torch.Tensor, factor: int) -> torch.Tensor:
    shape = [size * factor if size > 1 else size for size in x.shape]
    if x.is_floating_point():
        return torch.empty(shape, dtype=x.dtype).uniform_(float(x.min()), float(x.max()))
    return x.flatten()[torch.randint(x.numel(), shape)]


def samples_of(op: Any) -> Iterator[Sample]:
    """Those that can be enlarged, the largest first."""
    dtype = torch.float32 if torch.float32 in op.supported_dtypes("cpu") else torch.int64
    if dtype not in op.supported_dtypes("cpu"):
        return

    def size(sample: Any) -> int:
        return sum(x.numel() for x in pytree.tree_leaves(sample.input) if torch.is_tensor(x))

    for sample in sorted(op.sample_inputs("cpu", dtype), key=size, reverse=True)[:MOST_SAMPLES]:
        try:
            call = Sample(op, sample)
            on_meta = call(*(x.to("meta") for x in call.inputs)) if len(call.inputs) > 1 else ()
        except Exception:  # An argument, such as a shape, no longer fits the tensors.
            continue
        if all(x.numel() < MOST_WORK for x in pytree.tree_leaves(on_meta) if torch.is_tensor(x)):
            yield call


def seconds_of(call: Callable[[], object]) -> float:
    time.sleep(0.01)  # The other engine's threads stop spinning.
    times, start = [], time.perf_counter()
    while len(times) < 2 or time.perf_counter() - start < 0.015:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    return min(times)


def speed_of(op: Any) -> float | None:
    """Nothing for an operator that gives a view, is refused, or has no sample that fits."""
    for call in samples_of(op):
        try:
            results = list(filter(torch.is_tensor, pytree.tree_leaves(call(*call.inputs))))
            program = torch.export.export(call, call.inputs)
        except Exception:
            continue
        memory = {x.untyped_storage().data_ptr() for x in call.inputs}
        if all(
            y.layout != torch.strided or y.untyped_storage().data_ptr() in memory for y in results
        ):
            return None
        try:
            ours = partial(flambeau.compile(program, threads=THREADS), *call.inputs)
            return median(
                seconds_of(partial(call, *call.inputs)) / seconds_of(ours) for _ in range(3)
            )
        except flambeau.Error:
            return None
    return None


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__, "operators")
    parser.add_argument("--only", nargs="+", default=[], help="operators by their full names")
    options = parser.parse_args()
    quieten()
    torch.set_num_threads(THREADS)
    speeds = {}
    for op in op_db:
        if options.only and op.full_name not in options.only:
            continue
        torch.manual_seed(0)
        if speed := speed_of(op):
            speeds[op.full_name] = speed
            print(f"{op.full_name}: {speed:.2f}x", flush=True)
    slow = sorted((name for name in speeds if speeds[name] < SLOW), key=speeds.__getitem__)
    parts = [
        f"Over {len(speeds)} operators, on about {ELEMENTS:,} elements, Flambeau's speed over "
        f"eager PyTorch is {averages(speeds.values())}.",
        table([[f"Under {SLOW}x", "Speed"], *([f"`{n}`", f"{speeds[n]:.2f}x"] for n in slow)]),
    ]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
