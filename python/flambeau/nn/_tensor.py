"""Tensors while they are traced. Each method is a call of the importer's converter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from flambeau import _compiler
from flambeau._errors import InputError
from flambeau.nn._expr import Expr, Number, Size, is_number, native_expr, plain
from flambeau.nn._trace import builder_for

Operand: TypeAlias = "Tensor | Number"
Axes: TypeAlias = "int | Sequence[int] | None"


def convert_all(op: str, /, **args: Any) -> list[Tensor]:
    """Calls an operator's converter. The arguments have their ATen names."""
    natives = {name: _native_argument(value) for name, value in args.items()}
    return list(map(Tensor, builder_for(op).convert(op, natives)))


def convert(op: str, /, **args: Any) -> Tensor:
    return convert_all(op, **args)[0]


def _native_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value._native
    if isinstance(value, list | tuple):
        return list(map(_native_argument, value))
    if value is None or isinstance(value, str | _compiler.DType):
        return value
    if not is_number(value):
        raise InputError(f"expected an nn.Tensor or a number, got {type(value).__name__}")
    return native_expr(value)


def _listed(items: tuple[Any, ...]) -> list[Any]:
    """Sizes may be given one by one, or as one sequence."""
    return list(items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items)


def _binary(op: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    if swapped:
        return lambda x, other: convert(op, self=other, other=x)
    return lambda x, other: convert(op, self=x, other=other)


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: convert(op, self=x)


def _reduction(op: str) -> Callable[..., Tensor]:
    def method(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return convert(op, self=x, dim=dim, keepdim=keepdim)

    return method


class Tensor:
    """Its methods mean what PyTorch's do. Dtypes are names, such as "float32"."""

    __array_ufunc__ = None

    def __init__(self, native: _compiler.Tensor) -> None:
        self._value = native

    @property
    def _native(self) -> _compiler.Tensor:
        return self._value

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each fixed size, and an Expr for each other."""
        return tuple(map(plain, self._native.shape))

    @property
    def dtype(self) -> str:
        return self._native.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __matmul__ = _binary("matmul")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    maximum, minimum = _binary("maximum"), _binary("minimum")
    __neg__, __abs__, __invert__ = map(_unary, ("neg", "abs", "bitwise_not"))
    exp, log, sqrt, rsqrt, abs = map(_unary, ("exp", "log", "sqrt", "rsqrt", "abs"))
    sin, cos, tanh, sigmoid, erf = map(_unary, ("sin", "cos", "tanh", "sigmoid", "erf"))
    sum, mean, amax, amin, argmax = map(_reduction, ("sum", "mean", "amax", "amin", "argmax"))

    def __pow__(self, exponent: Operand) -> Tensor:
        return convert("pow", self=self, exponent=exponent)

    def __rpow__(self, base: Operand) -> Tensor:
        return convert("pow", self=base, exponent=self)

    def __bool__(self) -> bool:
        raise InputError("a tensor's value is not known until the model runs; use where()")

    def __iter__(self) -> Any:
        return iter(convert_all("unbind", self=self, dim=0))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"

    def to(self, dtype: str) -> Tensor:
        return convert("_to_copy", self=self, dtype=_compiler.DType(dtype))

    def reshape(self, *shape: Size | Sequence[Size]) -> Tensor:
        return convert("reshape", self=self, shape=_listed(shape))

    view = reshape

    def expand(self, *shape: Size | Sequence[Size]) -> Tensor:
        return convert("expand", self=self, size=_listed(shape))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        return convert("permute", self=self, dims=_listed(dims))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return convert("transpose", self=self, dim0=dim0, dim1=dim1)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return convert("flatten", self=self, start_dim=start_dim, end_dim=end_dim)

    def unsqueeze(self, dim: int) -> Tensor:
        return convert("unsqueeze", self=self, dim=dim)

    def squeeze(self, dim: int) -> Tensor:
        return convert("squeeze", self=self, dim=dim)

    def chunk(self, chunks: int, dim: int = 0) -> list[Tensor]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def split(self, sizes: int | Sequence[Size], dim: int = 0) -> list[Tensor]:
        length = self.shape[dim]
        if not isinstance(sizes, Sequence):
            if not isinstance(length, int):
                raise InputError(f"an axis of size {length} needs a list of sizes to be split by")
            sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
        return convert_all("split_with_sizes", self=self, split_sizes=sizes, dim=dim)

    def cumsum(self, dim: int) -> Tensor:
        return convert("cumsum", self=self, dim=dim)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        return convert("clamp", self=self, min=min, max=max)

    def item(self) -> Any:
        """The one element, as a symbolic number."""
        return plain(builder_for("item").item(self.reshape(())._native))

    def at(self, *index: Size, otherwise: Number | None = None) -> Expr:
        """One element, for an index expression. `otherwise` is the value out of bounds."""
        fallback = None if otherwise is None else native_expr(otherwise)
        return Expr(self._native.read(list(map(native_expr, index)), fallback))

    def __getitem__(self, key: Any) -> Tensor:
        """Takes ints, slices, None and one ellipsis; or a single tensor of indices."""
        if isinstance(key, Tensor):
            return convert("index", self=self, indices=[key])
        keys = key if isinstance(key, tuple) else (key,)
        rest = self.ndim - sum(k is not None and k is not ... for k in keys)
        if rest < 0 or sum(k is ... for k in keys) > 1:
            raise InputError(f"cannot index a tensor of rank {self.ndim} with {key}")
        x, dim = self, 0
        for k in keys:
            if k is ...:
                dim += rest
            elif k is None:
                x, dim = x.unsqueeze(dim), dim + 1
            elif isinstance(k, slice):
                x = convert("slice", self=x, dim=dim, start=k.start, end=k.stop, step=k.step)
                dim += 1
            else:
                x = convert("select", self=x, dim=dim, index=k)
        return x
