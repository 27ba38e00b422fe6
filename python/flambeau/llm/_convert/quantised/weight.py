"""A quantised weight that looks like float32 to transformers."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from flambeau.llm._convert.quantised.stored import Stored
from flambeau.llm._convert.scratch import PIECE, Scratch, multiplied, refuse_writing


class QuantisedWeight(Tensor):
    """Loading may transpose it, take its rows, or join it to others, as it does to stack experts.
    It stays quantised through those. Anything else gets its values in float32.
    """

    stored: Stored
    is_transposed: bool
    scratch: Scratch

    def __new__(cls, stored: Stored, is_transposed: bool, scratch: Scratch) -> QuantisedWeight:
        *matrices, rows, depth = stored.shape
        shape = [*matrices, depth, rows] if is_transposed else [*matrices, rows, depth]
        self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=torch.device("cpu")
        )
        self.stored, self.is_transposed, self.scratch = stored, is_transposed, scratch
        return self

    def widened(self) -> Tensor:
        """The values, a few rows at a time."""
        empty = torch.empty if self.numel() < 2 * PIECE else self.scratch.empty
        values = empty(self.stored.shape, dtype=torch.float32)
        step = PIECE // max(values[..., :1, :].numel(), 1) + 1
        for first in range(0, values.shape[-2], step):
            rows = operator.itemgetter((..., slice(first, first + step), slice(None)))
            rows(values).copy_(self.stored.along(values.ndim - 2, rows).dequantise())
        return values.mT if self.is_transposed else values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        result = multiplied(name, args, kwargs)
        if result is None and isinstance(args[0], cls):
            result = args[0]._view(name, func, args[1:], kwargs)
        if result is None and name in ("cat", "stack"):
            result = cls._joined(name == "stack", *args)
        if result is not None:
            return result
        refuse_writing(func, args, cls)
        scratch = next(x.scratch for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, cls))
        args, kwargs = pytree.tree_map_only(cls, cls.widened, (args, kwargs))
        if name in ("cat", "stack") and all(type(x) is Tensor for x in args[0]):
            return scratch.join(func.overloadpacket, *args, **kwargs)
        return func(*args, **kwargs)

    def _with(self, stored: Stored) -> QuantisedWeight:
        return QuantisedWeight(stored, self.is_transposed, self.scratch)

    def _stored_axis(self, axis: int) -> int:
        axis %= self.ndim
        return 2 * self.ndim - 3 - axis if self.is_transposed and axis >= self.ndim - 2 else axis

    def _view(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        last = self.ndim - 1
        keeps_type = name == "_to_copy" and kwargs.get("dtype", torch.float32) == torch.float32
        if name in ("detach", "alias", "clone") or keeps_type:
            return self._with(self.stored)
        swaps = name == "transpose" and {x % self.ndim for x in args} == {last - 1, last}
        if swaps or name == "t":
            return QuantisedWeight(self.stored, not self.is_transposed, self.scratch)
        if name == "embedding" and not self.is_transposed:
            rows = self.stored.along(0, lambda x: x[args[0].flatten()])
            return rows.dequantise().unflatten(0, args[0].shape)
        if name == "unbind" and self.ndim > 2 and not any(args):
            return [self[i] for i in range(len(self))]
        if name in ("split", "split_with_sizes"):
            axis, first, pieces = args[1] if args[1:] else 0, 0, []
            for piece in func(torch.empty(self.shape, device="meta"), *args):
                pieces.append(self.narrow(axis, first, piece.shape[axis]))
                first += piece.shape[axis]
            return pieces
        if name not in ("slice", "select") or not args:
            return None
        if func(torch.empty(self.shape, device="meta"), *args).shape == self.shape:
            return self._with(self.stored)
        axis = self._stored_axis(args[0])
        if axis >= (last if name == "slice" else last - 1):
            return None
        return self._with(self.stored.along(axis, lambda x: func(x, axis, *args[1:])))

    @classmethod
    def _joined(cls, adds_axis: bool, weights: list[Any], axis: int = 0) -> Any:
        forms = {
            (x.stored.layout, x.is_transposed, x.stored.parts[1].dtype) if type(x) is cls else None
            for x in weights
        }
        if None in forms or len(forms) > 1 or (adds_axis and axis != 0):
            return None
        first, stored = weights[0], [x.stored for x in weights]
        axis = 0 if adds_axis else first._stored_axis(axis)
        if not adds_axis and axis == first.ndim - 1:
            return None

        def join(parts: list[Tensor]) -> Any:
            return first.scratch.join(torch.stack if adds_axis else torch.cat, parts, axis)

        places = None
        if any(x.places is not None for x in stored):
            usual = torch.arange(stored[0].layout.depth, dtype=torch.int32)
            each = [
                usual.expand(*x.shape[:-2], 1, -1) if x.places is None else x.places for x in stored
            ]
            joins_rows = not adds_axis and axis == first.ndim - 2
            if joins_rows and not all(torch.equal(x, each[0]) for x in each):
                return None
            places = each[0] if joins_rows else join(each)
        parts = [join(list(same)) for same in zip(*(x.parts for x in stored), strict=True)]
        return first._with(Stored(stored[0].layout, parts, places))


def as_weight(stored: Stored, scratch: Scratch, is_transposed: bool = False) -> Tensor:
    """Moves the parts that were unpacked in memory to files. A weight that no kernel can read as it
    is stored, such as one with blocks of 8, is widened to float32."""
    parts = [x if _is_mapped(x) else scratch.copy(x) for x in stored.parts]
    weight = QuantisedWeight(dataclasses.replace(stored, parts=parts), is_transposed, scratch)
    layout = stored.layout
    has_nan = layout.codes == "fp8" and bool((parts[0] & 0x7F).max() == 0x7F)
    is_readable = layout.block % 16 == 0 or layout.block >= layout.depth
    return weight if is_readable and not has_nan else weight.widened()


def _is_mapped(x: Tensor) -> bool:
    """Only memory that PyTorch has allocated can be resized."""
    return x.is_contiguous() and not x.untyped_storage().resizable()
