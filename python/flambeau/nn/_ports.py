"""Converts between specs or nested values and the flat values of the compiler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from flambeau import _compiler
from flambeau._errors import InputError
from flambeau._objects import Object, traced
from flambeau._signature import Tree
from flambeau.nn import spec
from flambeau.nn._expr import Expr, is_number, native_expr
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import current


class Port(NamedTuple):
    name: str
    type: _compiler.TensorType
    object: str


def container(kind: str, items: list[Tree], keys: list[Any] | None = None) -> Tree:
    return {"kind": kind, "name": "", "keys": keys or [], "items": items}


def ports_of(name: str, wanted: spec.Spec) -> Iterator[Port]:
    if isinstance(wanted, spec.Tuple):
        for position, item in enumerate(wanted.items):
            yield from ports_of(f"{name}_{position}", item)
    elif isinstance(wanted, spec.Tensor):
        yield Port(name, _compiler.TensorType(wanted.dtype, list(map(_size, wanted.shape))), "")
    elif isinstance(wanted, spec.Int):
        yield Port(name, _compiler.TensorType("int64", []), "")
    elif (
        isinstance(wanted, spec.Object)
        and issubclass(wanted.type, Object)
        and wanted.type.type_name
    ):
        yield Port(name, _compiler.TensorType("int64", []), wanted.type.type_name)
    else:
        raise InputError(f"'{name}': expected a spec, and for an Object a subclass, got {wanted!r}")


def tree_of(wanted: spec.Spec) -> Tree:
    if isinstance(wanted, spec.Tuple):
        return container("tuple", list(map(tree_of, wanted.items)))
    return {"kind": "number" if isinstance(wanted, spec.Int) else "tensor"}


def nest(wanted: spec.Spec, values: Iterator[_compiler.Tensor]) -> Any:
    if isinstance(wanted, spec.Tuple):
        return tuple(nest(item, values) for item in wanted.items)
    if isinstance(wanted, spec.Object):
        return traced(wanted.type, next(values))
    x = Tensor(next(values))
    return x.item() if isinstance(wanted, spec.Int) else x


def flatten(value: Any, leaves: list[tuple[_compiler.Tensor, str]]) -> Tree:
    """Adds each tensor, number and object to `leaves`, with the name of the object's type."""
    if value is None:
        return {"kind": "literal", "value": None}
    if isinstance(value, dict):
        return container("dict", [flatten(x, leaves) for x in value.values()], list(value))
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return container(kind, [flatten(x, leaves) for x in value])
    if isinstance(value, Tensor):
        leaves.append((value._native, ""))
    elif isinstance(value, Object) and value._traced is not None:
        leaves.append((value._traced, value.type_name))
    elif is_number(value):
        number = native_expr(value)
        dtype = "float64" if number.is_float else "bool" if number.dtype == "bool" else "int64"
        leaves.append((current().builder.compute([], number, dtype), ""))
        return {"kind": "number"}
    else:
        raise InputError(f"expected a traced tensor, number or object, got {type(value).__name__}")
    return {"kind": "tensor"}


def _size(size: int | str | spec.Size | Expr) -> _compiler.Expr:
    if isinstance(size, str):
        size = spec.Size(size)
    if not isinstance(size, spec.Size):
        return native_expr(size)
    trace = current()
    if size.name not in trace.sizes:
        trace.sizes[size.name] = _compiler.symbol(size.name, max(size.min, 0), size.max)
    known = Expr(trace.sizes[size.name])
    fits = (known >= size.min) & (True if size.max is None else known <= size.max)
    trace.builder.assume(fits._native, f"the size {size.name} is outside {size}")
    return known._native
