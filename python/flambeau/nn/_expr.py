"""Symbolic numbers: sizes, indices, and the elements in an index expression."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

from flambeau import _compiler
from flambeau._errors import InputError

Number: TypeAlias = "Expr | bool | int | float"
Size: TypeAlias = "Expr | int"


def is_number(value: object) -> bool:
    return isinstance(value, Expr | numbers.Real)


def native_expr(number: Number) -> _compiler.Expr:
    if isinstance(number, Expr):
        return number._native
    if isinstance(number, bool):
        return _compiler.Expr(number)
    if isinstance(number, numbers.Real):
        return _compiler.Expr(
            int(number) if isinstance(number, numbers.Integral) else float(number)
        )
    raise InputError(f"expected a number, got {type(number).__name__}")


def plain(native: _compiler.Expr) -> Any:
    """A Python number if it is known, and otherwise an Expr."""
    return Expr(native) if native.value is None else native.value


def apply(name: str, *args: Number) -> Expr:
    operands = list(map(native_expr, args))
    # Beside a float, a size or an index is promoted to float, as an int is in Python.
    if any(x.is_float for x in operands):
        like = next((x for x in operands if x.is_float and x.value is None), None)
        dtype = like.dtype if like else "float32"
        operands = [x.cast(dtype) if x.is_index and x.value is None else x for x in operands]
    return Expr(_compiler.apply(name, operands))


def _of_numbers(method: Callable[[Expr, Number], Expr]) -> Callable[[Expr, Number], Expr]:
    """Leaves an operator to its other operand, such as a tensor, if that is not a number."""
    return lambda self, other: method(self, other) if is_number(other) else NotImplemented


def _operator(name: str, swapped: bool = False) -> Callable[[Expr, Number], Expr]:
    return _of_numbers(lambda a, b: apply(name, b, a) if swapped else apply(name, a, b))


def _function(name: str) -> Callable[[Expr], Expr]:
    return lambda self: apply(name, self._as_float())


class Expr:
    """A number that is known only when the model runs."""

    def __init__(self, native: _compiler.Expr) -> None:
        self._native = native

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __lt__, __gt__ = _operator("<"), _operator("<", True)
    __le__, __ge__ = _operator("<="), _operator("<=", True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __eq__ = _operator("==")  # type: ignore[assignment]
    __ne__ = _of_numbers(lambda a, b: ~(a == b))  # type: ignore[assignment]
    exp, log, sqrt, erf = map(_function, ("exp", "log", "sqrt", "erf"))
    sin, cos, tanh, floor = map(_function, ("sin", "cos", "tanh", "floor"))

    def minimum(self, other: Number) -> Expr:
        return apply("min", self, other)

    def maximum(self, other: Number) -> Expr:
        return apply("max", self, other)

    @_of_numbers
    def __truediv__(self, other: Number) -> Expr:
        return apply("/", self if native_expr(other).is_float else self._as_float(), other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("/", other, self._as_float())

    @_of_numbers
    def __floordiv__(self, other: Number) -> Expr:
        quotient = apply("/", self, other)
        return apply("floor", quotient) if quotient._native.is_float else quotient

    def __rfloordiv__(self, other: Number) -> Expr:
        return Expr(native_expr(other)) // self

    @_of_numbers
    def __pow__(self, other: Number) -> Expr:
        return apply("pow", self._as_float(), other)

    def __rpow__(self, other: Number) -> Expr:
        return apply("pow", other, self._as_float())

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        if self._native.value is None:
            raise InputError(f"'{self}' is not known until the model runs; use where()")
        return bool(self._native.value)

    def __repr__(self) -> str:
        return str(self._native)

    def to(self, dtype: str) -> Expr:
        return Expr(self._native.cast(dtype))

    def where(self, condition: Number, otherwise: Number) -> Expr:
        """This value where the condition holds, and `otherwise` elsewhere."""
        return apply("select", condition, self, otherwise)

    def _as_float(self) -> Expr:
        return self if self._native.is_float else self.to("float32")
