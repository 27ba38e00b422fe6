"""Works on weights that are too large to hold in memory all at once."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PIECE = 1 << 20
"""How many elements are converted to float32 at a time."""


def on_disk(
    shape: Sequence[int], dtype: torch.dtype, scratch: Path, least: int = 1 << 16
) -> Tensor:
    """A tensor backed by an unlinked file, so that the system can reclaim its memory. One of fewer
    than `least` elements stays in memory."""
    count = math.prod(shape)
    if count < least:
        return torch.empty(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)  # A full disk fails here.
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(tuple(shape))


def stored_as(x: Tensor, dtype: torch.dtype, scratch: Path) -> Tensor:
    return on_disk(x.shape, dtype, scratch).copy_(x)


def multiplied(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The float32 result of the ATen operator with that name, if it is a matrix product."""
    if name in ("mm", "addmm") and not kwargs:
        product = _multiply(*args[-2:])
        return product + args[0].float() if name == "addmm" else product
    if name in ("_grouped_mm", "grouped_mm_fallback"):
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if len(tensors) == 3:
            groups = zip(args[0].tensor_split(tensors[2][:-1].tolist()), args[1], strict=True)
            return torch.cat([_multiply(rows, matrix) for rows, matrix in groups])
    return None


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies piece by piece, in one buffer: with one each, the heap would grow to hold all."""
    product, step = torch.empty(len(left), right.shape[1]), PIECE // max(len(right), 1) + 1
    wide = torch.empty_like(right[:, :step], dtype=torch.float32) if len(left) else product
    for first in range(0, right.shape[1] if len(left) else 0, step):
        piece = right[:, first : first + step]
        product[:, first : first + step] = left.float() @ wide[:, : piece.shape[1]].copy_(piece)
    return product
