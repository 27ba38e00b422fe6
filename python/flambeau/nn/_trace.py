"""The program that is being built."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from flambeau import _compiler
from flambeau._errors import InputError

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@dataclass
class Trace:
    builder: _compiler.Builder
    files: list[Path]
    """The files that hold the C functions that are called."""
    method: _compiler.Method | None = None
    """None for a custom operator of an exported program."""
    paths: dict[int, str] = field(default_factory=dict)
    """The path of each module and parameter, by its `id`."""
    path: str = ""
    sizes: dict[str, _compiler.Expr] = field(default_factory=dict)
    weights: dict[object, _compiler.Tensor] = field(default_factory=dict)
    states: dict[object, _compiler.Tensor] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def own_method(self) -> _compiler.Method:
        if self.method is None:
            raise InputError("a custom operator has no weights or state; pass them as arguments")
        return self.method


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise InputError("flambeau.nn computes nothing by itself; call what nn.compile gives")
    return trace


def builder_for(op: str) -> _compiler.Builder:
    """Returns the builder, after telling it which line of user code the next nodes come from."""
    trace = current()
    if trace.method is not None:
        frame: FrameType = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("flambeau."):
            frame = frame.f_back
        location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        trace.builder.locate(op, trace.path, location)
    return trace.builder
