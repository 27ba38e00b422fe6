"""Compares a compiled program with PyTorch's own values, or a quantised one with float32."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from flambeau._build import Settings, options
from flambeau._errors import InputError
from flambeau._progress import progress

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from flambeau import _compiler


@dataclass(frozen=True)
class Difference:
    """The first value that differs from PyTorch's. `str()` shows these fields and the mismatch."""

    name: str  # In the exported graph.
    operator: str
    module: str
    location: str
    source: str
    fault: Literal["converter", "optimisation"]
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class QuantisationReport:
    """Each error is relative: the distance from the float32 output, divided by its norm.

    For an output of integers or bools, it is the share of the elements that differ.
    """

    outputs: dict[str, float]
    layers: dict[str, float]  # The error if only that module is quantised, largest first.
    message: str

    def __str__(self) -> str:
        return self.message


@progress("verifying")
def verify(
    model: ExportedProgram | torch.nn.Module | str | os.PathLike[str],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    target: str = "host",
    precision: str = "highest",
    operators: Mapping[str, Callable[..., Any]] | None = None,
    tolerance: float | None = None,
    quantize: str | None = None,
    keep: str | Sequence[str] | None = None,
) -> Difference | QuantisationReport | None:
    """Runs one call in PyTorch and compiled, and returns the first intermediate that differs.

    Returns None if none does. A module is first exported with the same arguments. `tolerance` is a
    fraction of each tensor's largest magnitude: by default 0.001, or 0.05 if the program or
    `precision` uses low-precision types. With `quantize`, it returns a report of the error that
    quantising adds, and of where it arises.

    For the path of an ONNX model, the values are held against those of the reference schedule.
    """
    settings = Settings(target, precision, quantize=quantize, keep=keep)
    if isinstance(model, str | os.PathLike):
        return _verify_onnx(model, args, kwargs or {}, settings, tolerance)

    import torch

    from flambeau import _export, _intermediates

    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(model, torch.nn.Module):
        program = _export.exported(model, args, kwargs, dynamic_shapes)
    elif isinstance(model, torch.export.ExportedProgram):
        program = _export.exported(model, None, None, dynamic_shapes)
    else:
        raise InputError(f"expected an ExportedProgram or an nn.Module, got {type(model).__name__}")
    program, parsed = _export.parse(program)
    call = _intermediates.Call(program, args, kwargs or {})
    files: list[Path] = []
    converters = _export.converters(operators or {}, files)
    if operators:
        parsed.to_module(converters)  # Only tracing the operators reveals their C files.
    how = options(settings, list(files))
    if quantize:
        return _report(parsed.to_module(converters).measure_quantisation(how, call.arrays))
    return _difference(parsed.verify(converters, how, call.arrays, call.intermediates(), tolerance))


def _verify_onnx(
    path: str | os.PathLike[str],
    args: Any,
    kwargs: dict[str, Any],
    settings: Settings,
    tolerance: float | None,
) -> Difference | QuantisationReport | None:
    from flambeau import _compiler

    if not _compiler.is_onnx_model(path):
        raise InputError(f"expected an ExportedProgram, an nn.Module or an ONNX file, got {path}")
    names = [port.name for port in _compiler.OnnxModel.read(path).inputs]
    args = args if isinstance(args, tuple | list) else (args,)
    if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
        raise InputError(f"expected the inputs {names}")
    arrays = [np.asarray(x) for x in (*args, *(kwargs[name] for name in names[len(args) :]))]
    shapes = {name: x.shape for name, x in zip(names, arrays, strict=True)}
    module, how = _compiler.read_module(path, shapes), options(settings)
    if settings.quantize:
        return _report(module.measure_quantisation(how, arrays.copy))
    return _difference(module.verify(how, arrays.copy, tolerance))


def _report(report: _compiler.QuantisationReport) -> QuantisationReport:
    return QuantisationReport(dict(report.outputs), dict(report.layers), report.message)


def _difference(found: _compiler.Difference | None) -> Difference | None:
    if found is None:
        return None
    operator, module, location, source = found.origin
    return Difference(
        *(found.name, operator, module, location, source),
        "converter" if found.is_in_converter else "optimisation",
        found.message,
    )
