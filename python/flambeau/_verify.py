"""Compares a compiled program with PyTorch's own values, or a quantised one with float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from flambeau._build import Settings, options
from flambeau._errors import InputError
from flambeau._progress import progress

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram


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
    model: ExportedProgram | torch.nn.Module,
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
    """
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
    how = options(Settings(target, precision, quantize=quantize, keep=keep), list(files))
    if quantize:
        report = parsed.to_module(converters).measure_quantisation(how, call.arrays)
        return QuantisationReport(dict(report.outputs), dict(report.layers), report.message)
    found = parsed.verify(converters, how, call.arrays, call.intermediates(), tolerance)
    if found is None:
        return None
    operator, module, location, source = found.origin
    return Difference(
        *(found.name, operator, module, location, source),
        "converter" if found.is_in_converter else "optimisation",
        found.message,
    )
