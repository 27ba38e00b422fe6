"""Tracing a module's methods, and a custom operator's function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flambeau import _compiler
from flambeau._build import Settings, build
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau.nn import _ports
from flambeau.nn._expr import plain
from flambeau.nn._module import Module
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import Trace
from flambeau.nn.spec import Spec


def compile(module: Module, methods: Mapping[str, Mapping[str, Spec]], **options: Any) -> Model:
    """Compiles each of the named methods, for the arguments that its specs describe.

    They share one set of weights and state. `options` are those of `flambeau.compile`: `target`,
    `precision`, `threads`, `tuning`, `quantize`, `keep`, `prefer` and `assets`.
    """
    settings = Settings(**options)
    if not methods:
        raise InputError('name at least one method: compile(module, {"forward": {"x": ...}})')
    files: list[Path] = []
    traced = [_trace(module, name, arguments, files) for name, arguments in methods.items()]
    return build(traced, settings, files)


def _trace(
    module: Module, name: str, specs: Mapping[str, Spec], files: list[Path]
) -> _compiler.Module:
    _compiler.require_method_name(name)
    if not callable(getattr(module, name, None)):
        raise InputError(f"{type(module).__name__} has no method '{name}'")
    method = _compiler.Method(name)
    paths = {id(child): path for path, child in module._descendants("")}
    trace = Trace(method.builder, files, method, paths)
    leaves: list[tuple[_compiler.Tensor, str]] = []
    with trace.active():
        ports = [port for key, wanted in specs.items() for port in _ports.ports_of(key, wanted)]
        inputs = iter([method.input(*port) for port in ports])
        arguments = {key: _ports.nest(wanted, inputs) for key, wanted in specs.items()}
        outputs = _ports.flatten(getattr(module, name)(**arguments), leaves)
    positional = _ports.container("tuple", list(map(_ports.tree_of, specs.values())))
    call = _ports.container("tuple", [positional, _ports.container("dict", [])])
    structure = json.dumps({"names": list(specs), "inputs": call, "outputs": outputs})
    values, objects = [value for value, _ in leaves], [kind for _, kind in leaves]
    return method.finish(values, objects, list(trace.states.values()), structure)


def as_converter(
    function: Callable[[dict[str, Any]], Any], files: list[Path]
) -> Callable[[_compiler.Builder, dict[str, Any]], list[_compiler.Tensor]]:
    """Makes a converter for the importer from a function of an operator's named arguments."""

    def wrap(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(wrap, value))
        if isinstance(value, _compiler.Expr):
            return plain(value)
        return Tensor(value) if isinstance(value, _compiler.Tensor) else value

    def convert(builder: _compiler.Builder, given: dict[str, Any]) -> list[_compiler.Tensor]:
        leaves: list[tuple[_compiler.Tensor, str]] = []
        with Trace(builder, files).active():
            _ports.flatten(function({name: wrap(x) for name, x in given.items()}), leaves)
        return [value for value, _ in leaves]

    return convert
