"""What a method does beside giving results. Effects happen in the order that they are written."""

from __future__ import annotations

from typing import Any

from flambeau import _compiler
from flambeau._errors import InputError
from flambeau.nn import _ports
from flambeau.nn._module import to_constant
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import builder_for, current


class Effect:
    """The base of State and Print."""


class State(Effect):
    """A tensor that lasts from call to call. Each session has its own, which all methods share."""

    def __init__(self, initial: Any) -> None:
        self._initial = to_constant("state", initial)

    def read(self) -> Tensor:
        trace = current()
        if self not in trace.states:
            trace.states[self] = trace.own_method().state(self._initial)
        return Tensor(trace.states[self])

    def write(self, value: Tensor) -> None:
        held = self.read()
        if (value.dtype, str(value.shape)) != (held.dtype, str(held.shape)):
            raise InputError(f"the state is a {held}, and cannot take a {value}")
        current().states[self] = value._native


class Print(Effect):
    """Writes a line to standard output when the model runs. Each "{}" shows the next value."""

    def __call__(self, text: str, *values: Any) -> None:
        leaves: list[tuple[_compiler.Tensor, str]] = []
        _ports.flatten(values, leaves)
        if text.count("{}") != len(leaves):
            raise InputError(f"{text!r} does not have a place for each of {len(leaves)} values")
        builder_for("print").print(text, [value for value, _ in leaves])
