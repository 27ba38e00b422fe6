"""Works on weights that are too large to hold in memory all at once."""

from __future__ import annotations

import math
import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flambeau._errors import UnsupportedError

PIECE = 1 << 20
"""How many elements are converted to float32 at a time."""
_SHARED_FILE_BYTES, _ALIGNMENT = 1 << 24, 64


class Scratch:
    """Gives tensors that are backed by unlinked files, so that the system can reclaim their memory.

    Small tensors share a file, since a process may have only so many mappings.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._free, self._lock = folder, np.empty(0, np.uint8), threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        with self._lock:  # transformers loads on several threads.
            if size > len(self._free):
                self._free = self._new_file(max(size, _SHARED_FILE_BYTES))
            own, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return torch.from_numpy(own).view(dtype).view(tuple(shape))

    def copy(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.empty(x.shape, dtype or x.dtype).copy_(x)

    def join(self, function: Any, parts: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """`function` is `torch.cat` or `torch.stack`."""
        like = function([x.to("meta") for x in parts], *args, **kwargs)
        result: Tensor = function(parts, *args, **kwargs, out=self.empty(like.shape, like.dtype))
        return result

    def _new_file(self, size: int) -> Any:
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk fails here.
            return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8).numpy()


def refuse_writing(func: Any, args: Any, kind: type) -> None:
    """A weight of that class only stands for its values, so a change to them would be lost."""
    if func._schema.is_mutable and isinstance(args[0], kind):
        raise UnsupportedError(f"it changes a weight, by {func.overloadpacket.__name__}")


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
