"""The layouts of GGUF's quantised types. Each function takes blocks of bytes, as [..., bytes]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flambeau.llm._convert.quantised.stored import Layout, Stored, join_bytes, mxfp4_scales


def _fields(data: Tensor, bits: int, run: int) -> Any:
    """Each `run` bytes hold `run` codes in their lowest bits, the next `run` above those, and so
    on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts & ((1 << bits) - 1)).flatten(-3)


def _half(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _signed(data: Tensor, bias: int = 0) -> Tensor:
    return data.to(torch.int8) - bias


def _four_bits(x: Tensor) -> list[Tensor]:
    return [_fields(x[..., 2:], 4, 16), _half(x[..., :2])]


def _five_bits(x: Tensor) -> Tensor:
    return torch.bitwise_or(_fields(x[..., 4:], 4, 16), _fields(x[..., :4], 1, 1) << 4)


def _with_minimum(codes: Tensor, x: Tensor) -> list[Tensor]:
    """code * scale + minimum, as a super-block of one block."""
    one = torch.ones_like(x[..., :1], dtype=torch.int8)
    return [codes, _half(x[..., :2]), one, -one, _half(x[..., 2:4])]


def _q2_k(x: Tensor) -> list[Tensor]:
    both, codes, scale, zero_scale = x.split([16, 64, 2, 2], -1)
    sub_scales, zeros = _signed(both & 15), _signed(both >> 4)
    return [_fields(codes, 2, 32), _half(scale), sub_scales, zeros, _half(zero_scale)]


def _q3_k(x: Tensor) -> list[Tensor]:
    top, low, sub_low, sub_top, scale = x.split([32, 64, 8, 4, 2], -1)
    sub_scales = _fields(sub_low, 4, 8) | _fields(sub_top, 2, 4) << 4
    return [
        (_fields(low, 2, 32) | _fields(top, 1, 32) << 2) + 4,
        _half(scale),
        _signed(sub_scales, 32),
    ]


def _with_six_bit_pairs(codes: Tensor, x: Tensor) -> list[Tensor]:
    """Twelve bytes hold eight sub-scales and eight zeros. The last four of each have their top two
    bits in the bytes of the first four."""
    first, zeros, rest = x[..., 4:16].split(4, -1)
    sub_scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], -1)
    zeros = torch.cat([zeros & 63, rest >> 4 | zeros >> 6 << 4], -1)
    return [codes, _half(x[..., :2]), _signed(sub_scales), _signed(zeros), _half(x[..., 2:4])]


def _q5_k(x: Tensor) -> list[Tensor]:
    return _with_six_bit_pairs(_fields(x[..., 48:], 4, 32) | _fields(x[..., 16:48], 1, 32) << 4, x)


def _q6_k(x: Tensor) -> list[Tensor]:
    low, top, sub_scales, scale = x.split([128, 64, 16, 2], -1)
    return [_fields(low, 4, 64) | _fields(top, 2, 32) << 4, _half(scale), _signed(sub_scales)]


def _iq4_xs(x: Tensor) -> list[Tensor]:
    scale, top, low, codes = x.split([2, 2, 4, 128], -1)
    sub_scales = _fields(low, 4, 1) | _fields(top, 2, 1) << 4
    return [_fields(codes, 4, 16), _half(scale), _signed(sub_scales, 32)]


class _Type(NamedTuple):
    codes: str
    bias: int
    block: int
    parts: Callable[[Tensor], list[Tensor]]


TYPES = {
    "Q4_0": _Type("i4", 8, 32, _four_bits),
    "Q4_1": _Type("u4", 0, 32, lambda x: _with_minimum(_fields(x[..., 4:], 4, 16), x)),
    "Q5_0": _Type("i5", 16, 32, lambda x: [_five_bits(x[..., 2:]), _half(x[..., :2])]),
    "Q5_1": _Type("u5", 0, 32, lambda x: _with_minimum(_five_bits(x[..., 4:]), x)),
    "Q8_0": _Type("i8", 0, 32, lambda x: [x[..., 2:], _half(x[..., :2])]),
    "Q2_K": _Type("u4", 0, 16, _q2_k),
    "Q3_K": _Type("i4", 8, 16, _q3_k),
    "Q4_K": _Type("u4", 0, 32, lambda x: _with_six_bit_pairs(_fields(x[..., 16:], 4, 32), x)),
    "Q5_K": _Type("u5", 0, 32, _q5_k),
    "Q6_K": _Type("i6", 32, 16, _q6_k),
    "IQ4_NL": _Type("iq4", 0, 32, _four_bits),
    "IQ4_XS": _Type("iq4", 0, 32, _iq4_xs),
    "MXFP4": _Type("fp4", 0, 32, lambda x: [_fields(x[..., 1:], 4, 16), mxfp4_scales(x[..., :1])]),
}


def read_blocks(name: str, blocks: Tensor) -> Stored:
    """`blocks` is [matrices..., rows, blocks, bytes], of the type with that name."""
    kind = TYPES[name]
    parts = kind.parts(blocks)
    super_block = parts[0].shape[-1] if len(parts) > 2 else 0
    codes, *others = (x.flatten(-2) for x in parts)
    layout = Layout(kind.codes, kind.bias, codes.shape[-1], kind.block, super_block, len(parts) > 3)
    return Stored(layout, [join_bytes(codes) if layout.codes_in_byte == 2 else codes, *others])
