"""Gives a graph's results the devices, strides and aliasing that they have in eager mode.

A compiled model's outputs are new, contiguous memory, but the code after a graph break may write
through a view, or rely on strides. So the export returns each storage once, with its strides, and
for each view its shape, strides and offset in that storage.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree


def describe(
    results: Sequence[Any], inputs: Sequence[Any], computed: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Returns an entry for each result, and the new storages that the entries refer to.

    An entry's "base" is an index into the inputs followed by those storages.

    `computed` has the value of each of the graph's nodes, in their order.
    """
    bases, entries = list(inputs), list[Any]()
    for position, y in enumerate(results):
        twin = next((i for i in range(position) if results[i] is y), None)
        is_shared = any(_shares(y, other) and other is not y for other in results)
        owners = [i for i, base in enumerate(bases) if _shares(y, base)]
        if twin is not None:
            entries.append({"result": twin})
        elif not owners and not is_shared and not _repeats_elements(y):
            entries.append({"value": _stored(y)})
        else:
            if not owners:
                owners = [len(bases)]
                bases.append(_storage_of(y, computed))
            owner = next((i for i in owners if bases[i] is y), owners[0])
            entries.append({"base": owner, "view": _view(y, bases[owner])})
    return entries, list(map(_stored, bases[len(inputs) :]))


def rebuild(described: tuple[list[Any], list[Any]], inputs: Sequence[Any]) -> list[Any]:
    entries, storages = described
    bases, results = [*inputs, *map(_restored, storages)], list[Any]()
    for entry in entries:
        if "value" in entry:
            results.append(_restored(entry["value"]))
        elif "result" in entry:
            results.append(results[entry["result"]])
        elif entry["view"] is None:
            results.append(bases[entry["base"]])
        else:
            results.append(_placed(bases[entry["base"]], *entry["view"]))
    return results


def _storage_of(y: torch.Tensor, computed: Sequence[Any]) -> Any:
    """A tensor over y's storage that covers all of it that the graph can reach."""
    by_node = ([x for x in pytree.tree_leaves(value) if _shares(x, y)] for value in computed)
    first, *siblings = next(filter(None, by_node))
    if siblings:  # One node returned several views, and perhaps none covers the whole storage.
        end = functools.reduce(torch.sym_max, map(_end_in_bytes, [first, *siblings]))
        first = first.as_strided([end // first.itemsize], [1], 0)
    first = first.conj() if first.is_conj() else first
    return first._neg_view() if first.is_neg() else first


def _end_in_bytes(x: torch.Tensor) -> Any:
    spans = ((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return sum(spans, x.storage_offset() + 1) * x.itemsize


def _stored(y: Any) -> tuple[Any, ...]:
    """Returns y permuted to memory order, its device, the inverse permutation and its strides."""
    if not isinstance(y, torch.Tensor):
        return (y,)
    if has_free_unbacked_symbols(y) or y.is_contiguous():
        return y, str(y.device)
    order = outermost_first(y)
    return y.permute(order), str(y.device), [order.index(x) for x in range(y.ndim)], y.stride()


def _restored(stored: tuple[Any, ...]) -> Any:
    y, *place = stored
    if place and not (place[0] == "cpu" and y.is_cpu):
        y = y.to(place[0])
    if len(place) < 2:
        return y
    y, strides = y.permute(place[1]), tuple(place[2])
    if y.stride() == strides:
        return y
    laid_out = y.new_empty_strided(y.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    laid_out[once] = y[once]
    return laid_out


def outermost_first(y: torch.Tensor) -> list[int]:
    strides = [x.node.hint if isinstance(x, torch.SymInt) else x for x in y.stride()]
    return sorted(range(y.ndim), key=lambda axis: -strides[axis])


def _repeats_elements(y: Any) -> bool:
    """Whether two elements may share memory, as in the results of `expand` and `unfold`."""
    if not isinstance(y, torch.Tensor) or has_free_unbacked_symbols(y) or y.is_contiguous():
        return False
    reach: Any = 0
    for axis in reversed(outermost_first(y)):
        if not statically_known_true(y.shape[axis] == 1) and y.stride(axis) <= reach:
            return True
        reach += (y.shape[axis] - 1) * y.stride(axis)
    return False


def _shares(x: Any, y: Any) -> bool:
    are_tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    return are_tensors and x.untyped_storage()._cdata == y.untyped_storage()._cdata


def _numbers(x: torch.Tensor) -> tuple[str, bool, bool]:
    """How x interprets its memory: its dtype, and its conjugate and negative bits."""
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
