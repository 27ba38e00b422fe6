"""Functions of tensors. They mean what those of `torch` and `torch.nn.functional` do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from flambeau import _compiler
from flambeau.nn._expr import Number, Size
from flambeau.nn._tensor import Operand, Tensor, convert

_PerAxis: TypeAlias = "int | Sequence[int]"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return convert("linear", input=x, weight=weight, bias=bias)


def embedding(indices: Tensor, weight: Tensor) -> Tensor:
    return convert("embedding", weight=weight, indices=indices)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves over as many spatial axes as the weight has."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return convert(f"conv{weight.ndim - 2}d", input=x, weight=weight, bias=bias, **window)


conv1d = conv2d = conv3d = conv


def max_pool2d(x: Tensor, size: _PerAxis, stride: _PerAxis = (), padding: _PerAxis = 0) -> Tensor:
    return convert("max_pool2d", self=x, kernel_size=size, stride=stride, padding=padding)


def avg_pool2d(x: Tensor, size: _PerAxis, stride: _PerAxis = (), padding: _PerAxis = 0) -> Tensor:
    return convert("avg_pool2d", self=x, kernel_size=size, stride=stride, padding=padding)


def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return convert("layer_norm", input=x, normalized_shape=shape, weight=weight, bias=bias, eps=eps)


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return convert("rms_norm", input=x, normalized_shape=shape, weight=weight, eps=eps)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return convert("group_norm", input=x, num_groups=groups, weight=weight, bias=bias, eps=eps)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    operands = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    return convert("scaled_dot_product_attention", **operands, **options)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return convert("softmax", self=x, dim=dim)


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    return convert("log_softmax", self=x, dim=dim)


def relu(x: Tensor) -> Tensor:
    return convert("relu", self=x)


def silu(x: Tensor) -> Tensor:
    return convert("silu", self=x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return convert("gelu", self=x, approximate=approximate)


def where(condition: Tensor, x: Operand, otherwise: Operand) -> Tensor:
    return convert("where", condition=condition, self=x, other=otherwise)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return convert("cat", tensors=tensors, dim=dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return convert("stack", tensors=tensors, dim=dim)


def pad(x: Tensor, amounts: Sequence[Size], value: Number = 0) -> Tensor:
    return convert("constant_pad_nd", self=x, pad=amounts, value=value)


def full(shape: Sequence[Size], value: Number, dtype: str = "float32") -> Tensor:
    return convert("full", size=shape, fill_value=value, dtype=_compiler.DType(dtype))


def arange(
    start: Number, end: Number | None = None, step: Number = 1, dtype: str = "int64"
) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    return convert("arange", start=start, end=end, step=step, dtype=_compiler.DType(dtype))
