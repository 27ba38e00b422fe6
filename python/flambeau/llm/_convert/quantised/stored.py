"""One form for the weights of every quantised format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flambeau import _compiler, nn
from flambeau.nn._trace import builder_for


class Layout(NamedTuple):
    """As StoredWeight in src/frontend/trace/stored_weight.h."""

    codes: str
    bias: int
    depth: int
    block: int
    super_block: int = 0
    has_zeros: bool = False

    @property
    def codes_in_byte(self) -> int:
        return 2 if len(_compiler.levels_of(self.codes)) == 16 else 1


@dataclass(frozen=True)
class Stored:
    """A weight of [matrices..., rows, depth]. Each part is [matrices..., rows, entries].

    The parts are the codes and the scales, and then any sub-scales, zeros and zero scales.
    """

    layout: Layout
    parts: list[Tensor]
    places: Tensor | None = None
    """[matrices..., 1, depth]: where each column is stored, if they are in another order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.parts[0].shape[:-1], self.layout.depth)

    def along(self, axis: int, view: Callable[[Tensor], Tensor]) -> Stored:
        """Applies a function that works along one axis, which is not the last."""
        places = self.places
        if places is not None and axis < len(self.shape) - 2:
            places = view(places)
        return dataclasses.replace(self, parts=list(map(view, self.parts)), places=places)

    def dequantise(self) -> Tensor:
        layout, (codes, scales, *rest) = self.layout, self.parts

        def spread(x: Tensor, length: int) -> Tensor:
            return x.float().repeat_interleave(length, -1)[..., : layout.depth]

        if layout.codes == "fp8":
            levels = codes.view(torch.float8_e4m3fn).float()
        else:
            table = torch.tensor(_compiler.levels_of(layout.codes), dtype=torch.float32)
            codes = split_bytes(codes) if layout.codes_in_byte == 2 else codes
            levels = table.roll(layout.bias)[codes[..., : layout.depth].int()]
        unit = scales = spread(scales, layout.super_block or layout.block)
        if layout.super_block:
            scales = scales * spread(rest.pop(0), layout.block)
            unit = spread(rest[-1], layout.super_block) if layout.has_zeros else unit
        values = levels * scales
        if layout.has_zeros:
            values -= spread(rest[0], layout.block) * unit
        if self.places is None:
            return values
        return values.gather(-1, self.places.long().expand_as(values))


def split_bytes(pairs: Tensor) -> Tensor:
    """Two four-bit codes from each byte of the last axis, the low one first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_bytes(codes: Tensor) -> Tensor:
    """The reverse of `split_bytes`."""
    even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def mxfp4_scales(exponents: Tensor) -> Tensor:
    """Half of each power of two, since the levels of "fp4" are twice its values."""
    return torch.exp2(exponents.float() - 128).bfloat16()


_library = torch.library.Library("flambeau", "FRAGMENT")
_library.define(
    "dequantise(Tensor[] parts, str codes, int bias, int depth, int block, int super_block, "
    "bool has_zeros, bool is_reordered) -> Tensor"
)
torch.library.register_fake(
    "flambeau::dequantise",
    lambda parts, _codes, _bias, depth, *_: parts[0].new_empty(
        (*parts[0].shape[:-1], depth), dtype=torch.float32
    ),
    lib=_library,
)


def _lower(parts: list[nn.Tensor], *fields: Any) -> nn.Tensor:
    return nn.Tensor(builder_for("dequantise").dequantise([x._native for x in parts], *fields))


OPERATORS = {"flambeau::dequantise": _lower}


class StoredParts(torch.nn.Module):
    """Holds a weight's parts while a model is exported, and gives the weight when it is called."""

    def __init__(self, stored: Stored, is_transposed: bool) -> None:
        super().__init__()
        self._fields = *stored.layout, stored.places is not None
        self._is_transposed = is_transposed
        places = [] if stored.places is None else [stored.places.squeeze(-2)]
        for position, part in enumerate([*stored.parts, *places]):
            self.register_buffer(f"part{position}" if position else "codes", part)

    def forward(self) -> Tensor:
        weight: Tensor = torch.ops.flambeau.dequantise(list(self._buffers.values()), *self._fields)
        return weight.mT if self._is_transposed else weight
