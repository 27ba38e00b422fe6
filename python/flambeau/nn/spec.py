"""What a method takes, and what a C function gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from flambeau import _objects
from flambeau.nn._expr import Expr


@dataclass(frozen=True)
class Size:
    """A symbolic size with a range. In one method, sizes of one name are equal."""

    name: str
    min: int = 0
    max: int | None = None


@dataclass(frozen=True)
class Tensor:
    """A name in the shape is short for a `Size` of that name."""

    shape: Sequence[int | str | Size | Expr]
    dtype: str = "float32"


@dataclass(frozen=True)
class Int:
    """A Python int, which the method sees as a symbolic number."""


@dataclass(frozen=True)
class Object:
    type: type[_objects.Object]


class Tuple:
    def __init__(self, *items: Spec) -> None:
        self.items = items


Spec: TypeAlias = Tensor | Int | Object | Tuple
