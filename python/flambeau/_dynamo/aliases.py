"""Keeps a graph's results on their devices, and views of its inputs and of each other.

A compiled model's outputs are new memory, but the code after a graph break may write through one.
So the export gives each shared storage once, and for each view the numbers that place it there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from flambeau._errors import UnsupportedError


def describe(results: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Gives an entry for each result, and the storages that entries refer to after the inputs."""
    bases, entries = list(inputs), list[Any]()
    for position, y in enumerate(results):
        twin = next((i for i in range(position) if results[i] is y), None)
        group = [other for other in results if _shares(y, other) and other is not y]
        owners = [i for i, base in enumerate(bases) if _shares(y, base)]
        if twin is not None:
            entries.append({"result": twin})
        elif not owners and not group:
            entries.append({"value": _with_device(y)})
        else:
            if not owners:
                owners = [len(bases)]
                end = functools.reduce(torch.sym_max, map(_end, [y, *group]))
                if any(_numbers(other) != _numbers(y) for other in group):
                    raise UnsupportedError(
                        "a graph gives one tensor as two dtypes, or conjugated too; clone one first"
                    )
                bases.append(y.as_strided([end], [1], 0))
            owner = next((i for i in owners if bases[i] is y), owners[0])
            entries.append({"base": owner, "view": _view(y, bases[owner])})
    return entries, list(map(_with_device, bases[len(inputs) :]))


def rebuild(described: tuple[list[Any], list[Any]], inputs: Sequence[Any]) -> list[Any]:
    entries, storages = described
    bases, results = [*inputs, *map(_on_device, storages)], list[Any]()
    for entry in entries:
        if "value" in entry:
            results.append(_on_device(entry["value"]))
        elif "result" in entry:
            results.append(results[entry["result"]])
        elif entry["view"] is None:
            results.append(bases[entry["base"]])
        else:
            results.append(_placed(bases[entry["base"]], *entry["view"]))
    return results


def _with_device(y: Any) -> tuple[Any, str | None]:
    """A compiled model has one device, so each result says which it belongs on."""
    return y, str(y.device) if isinstance(y, torch.Tensor) else None


def _on_device(placed: tuple[Any, str | None]) -> Any:
    y, device = placed
    return y if device is None or (device == "cpu" and y.is_cpu) else y.to(device)


def _shares(x: Any, y: Any) -> bool:
    are_tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    return are_tensors and x.untyped_storage()._cdata == y.untyped_storage()._cdata


def _end(x: torch.Tensor) -> Any:
    spans = ((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return sum(spans, x.storage_offset() + 1)


def _numbers(x: torch.Tensor) -> tuple[str, bool, bool]:
    """What it takes its memory for."""
    return str(x.dtype).removeprefix("torch."), x.is_conj(), x.is_neg()


def _view(y: torch.Tensor, base: torch.Tensor) -> Any:
    if y is base:
        return None
    bytes_apart = y.storage_offset() * y.itemsize - base.storage_offset() * base.itemsize
    numbers = _numbers(y) if _numbers(y) != _numbers(base) else None
    return list(y.shape), list(y.stride()), bytes_apart, numbers


def _placed(base: torch.Tensor, shape: Any, strides: Any, bytes_apart: int, numbers: Any) -> Any:
    start = base.storage_offset() * base.itemsize + bytes_apart
    if numbers is None:
        return base.as_strided(shape, strides, start // base.itemsize)
    dtype, is_conj, is_neg = numbers
    y = base.new_empty(0, dtype=getattr(torch, dtype))
    y.set_(base.untyped_storage(), start // y.itemsize, shape, strides)
    y = y.conj() if is_conj else y
    return y._neg_view() if is_neg else y
