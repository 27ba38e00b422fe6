"""A user's own operators: index expressions, and C functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flambeau import _compiler
from flambeau._errors import FormatError
from flambeau.nn import _ports, spec
from flambeau.nn._expr import Expr, Number, Size, native_expr
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import builder_for, current


def compute(
    shape: Sequence[Size], element: Callable[..., Number], dtype: str | None = None
) -> Tensor:
    """The tensor that has `element(i, j, ...)` at each index. It is fused like any other operator.

    By default its dtype is the element's. Half types are read as float32, so pass `dtype` to get a
    half result.
    """
    counters = [_compiler.counter(native_expr(size)) for size in shape]
    value = native_expr(element(*map(Expr, counters)))
    is_literal = value.is_float and value.value is not None
    natural = "int64" if value.is_index else "float32" if is_literal else value.dtype
    return Tensor(builder_for("compute").compute(counters, value, dtype or natural))


def reduce(shape: Sequence[Size], term: Callable[..., Number], combiner: str = "sum") -> Expr:
    """Combines `term(k, l, ...)` over every index, by "sum", "product", "minimum" or "maximum"."""
    counters = [_compiler.counter(native_expr(size)) for size in shape]
    value = native_expr(term(*map(Expr, counters)))
    return Expr(
        _compiler.reduce(combiner, counters, value.cast("int64") if value.is_index else value)
    )


class Extern:
    """A C function of the form in flambeau/extension.h, from a `.c` or `.o` file.

    Its code goes into the artifact. Calls are made in program order, even if nothing uses them.
    """

    def __init__(self, name: str, file: str | os.PathLike[str]) -> None:
        self._name, self._file = name, Path(file).resolve()
        if not self._file.is_file():
            raise FormatError(f"there is no file {file}")

    def __call__(self, *args: Any, returns: spec.Spec | None = None) -> Any:
        """Takes tensors and objects. A number becomes an int64 or float64 tensor of rank zero."""
        trace = current()
        if self._file not in trace.files:
            trace.files.append(self._file)
        leaves: list[tuple[_compiler.Tensor, str]] = []
        _ports.flatten(args, leaves)
        ports = list(_ports.ports_of("returns", returns)) if returns else []
        objects = [kind for _, kind in leaves] + [port.object for port in ports]
        results = builder_for(self._name).call(
            self._name, [value for value, _ in leaves], [port.type for port in ports], objects
        )
        return _ports.nest(returns, iter(results)) if returns else None
