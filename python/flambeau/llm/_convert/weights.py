"""Weights that stay in their mapped files, in their dtype, while a model computes in float32."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from flambeau._errors import UnsupportedError

_PIECE = 1 << 20  # How many elements are converted to float32 at a time.


class MappedWeight(Tensor):
    """Looks like float32 to transformers, but is never converted to float32 all at once.

    Tensors that loading derives from it, such as a stack of experts, go to a file in `scratch`.
    """

    stored: Tensor
    scratch: Path

    def __new__(cls, stored: Tensor, scratch: Path) -> MappedWeight:
        self = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), dtype=torch.float32, device=stored.device
        )
        self.stored, self.scratch = stored, scratch
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        weights = [x for x in tensors if isinstance(x, cls)]
        scratch = weights[0].scratch
        stored: Any = pytree.tree_map_only(cls, lambda x: x.stored, args)
        is_uniform = len(weights) == len(tensors) and len({x.stored.dtype for x in weights}) == 1
        if func.is_view:
            return pytree.tree_map_only(Tensor, lambda x: cls(x, scratch), func(*stored, **kwargs))
        if name == "clone":
            return cls(stored_as(stored[0], stored[0].dtype, scratch), scratch)
        if name in ("cat", "stack") and is_uniform:
            shape = func([x.to("meta") for x in stored[0]], *stored[1:], **kwargs).shape
            out = _on_disk(shape, stored[0][0].dtype, scratch)
            return cls(func.overloadpacket(*stored, **kwargs, out=out), scratch)
        if name == "equal" and is_uniform:
            return func(*stored)
        if name in ("embedding", "index"):
            return func(*stored, **kwargs).float()
        if name in ("mm", "addmm") and not kwargs:
            product = _multiply(*stored[-2:])
            return product + stored[0].float() if name == "addmm" else product
        if name in ("_grouped_mm", "grouped_mm_fallback") and len(tensors) == 3:
            groups = zip(stored[0].tensor_split(tensors[2][:-1].tolist()), stored[1], strict=True)
            return torch.cat([_multiply(rows, matrix) for rows, matrix in groups])
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise UnsupportedError(f"it changes a weight, by {name}")
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.stored.float(), (args, kwargs))
        return func(*args, **kwargs)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies piece by piece, in one buffer: with one each, the heap would grow to hold all."""
    product, step = torch.empty(len(left), right.shape[1]), _PIECE // max(len(right), 1) + 1
    wide = torch.empty_like(right[:, :step], dtype=torch.float32)
    for first in range(0, right.shape[1] if len(left) else 0, step):
        piece = right[:, first : first + step]
        product[:, first : first + step] = left.float() @ wide[:, : piece.shape[1]].copy_(piece)
    return product


def _on_disk(shape: Sequence[int], dtype: torch.dtype, scratch: Path) -> Tensor:
    """A tensor backed by an unlinked file, so that the system can reclaim its memory."""
    count = math.prod(shape)
    if count < _PIECE:
        return torch.empty(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)  # A full disk fails here.
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(tuple(shape))


def stored_as(x: Tensor, dtype: torch.dtype, scratch: Path) -> Tensor:
    return _on_disk(x.shape, dtype, scratch).copy_(x)


def unwrap(model: torch.nn.Module) -> None:
    """Leaves plain tensors for the export: matrices as they are stored, and the rest in float32."""
    plain: dict[Tensor, Tensor] = {}
    for module in model.modules():
        is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
        for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(x, MappedWeight):
                stored = x.stored.float() if is_convolution else x.stored
                setattr(module, name, plain.setdefault(x, torch.nn.Parameter(stored, False)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, MappedWeight):
                setattr(module, name, buffer.stored.float())


def call_in_float32(model: torch.nn.Module, **arguments: Any) -> Any:
    """Casts half weights to float32 for the call. The compiler still stores them as halves."""
    halves = {name: x.float() for name, x in model.named_parameters() if x.dtype != torch.float32}
    return torch.func.functional_call(model, halves, (), arguments)
