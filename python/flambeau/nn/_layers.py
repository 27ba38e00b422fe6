"""The usual layers, with the arguments and the parameter names that they have in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from flambeau.nn import functional as F
from flambeau.nn._module import Module, ModuleList, Parameter
from flambeau.nn._tensor import Tensor


def _repeated(sizes: int | Sequence[int], count: int = 1) -> tuple[int, ...]:
    return (sizes,) * count if isinstance(sizes, int) else tuple(sizes)


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Linear(Module):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, dtype: str = "float32"
    ) -> None:
        self.weight = Parameter([out_features, in_features], dtype)
        self.bias = Parameter([out_features], dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, dtype: str = "float32") -> None:
        self.weight = Parameter([num_embeddings, embedding_dim], dtype)

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)


class _Conv(Module):
    axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: str = "float32",
    ) -> None:
        window = _repeated(kernel_size, self.axes)
        self.weight = Parameter([out_channels, in_channels // groups, *window], dtype)
        self.bias = Parameter([out_channels], dtype) if bias else None
        self.settings = stride, padding, dilation, groups

    def forward(self, x: Tensor) -> Tensor:
        return F.conv(x, self.weight, self.bias, *self.settings)


class Conv1d(_Conv):
    axes = 1


class Conv2d(_Conv):
    axes = 2


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        bias: bool = True,
        dtype: str = "float32",
    ) -> None:
        self.weight = Parameter(_repeated(normalized_shape), dtype)
        self.bias = Parameter(self.weight.shape, dtype) if bias else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        *,
        dtype: str = "float32",
    ) -> None:
        self.weight = Parameter(_repeated(normalized_shape), dtype)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, *, dtype: str = "float32"
    ) -> None:
        self.weight = Parameter([num_channels], dtype)
        self.bias = Parameter([num_channels], dtype)
        self.num_groups, self.eps = num_groups, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)
