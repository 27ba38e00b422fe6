"""Compiling and loading. The compiler and torch are imported only when they are needed."""

from __future__ import annotations

import numbers
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flambeau import _runtime
from flambeau._build import Settings, build, options, thread_count
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau._progress import progress
from flambeau._samples import Sample, samples_of

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    Exported = str | os.PathLike[str] | ExportedProgram


@progress("compiling")
def compile(
    model: Exported | torch.nn.Module | Mapping[str, Exported],
    example_args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    target: str = "host",
    precision: str = "highest",
    threads: int | None = None,
    tuning: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
    keep: str | Sequence[str] | None = None,
    max_error: float | None = None,
    samples: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    prefer: str = "speed",
    operators: Mapping[str, Callable[..., Any]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    assets: Mapping[str, bytes] | None = None,
) -> Model:
    """Compiles a `.pt2`, ONNX or text IR file, an `ExportedProgram`, or a module.

    A mapping of names to files or programs gives one model with those methods. A module is
    first exported with `example_args`, `kwargs` and `dynamic_shapes`, which mean what they do to
    `torch.export.export`. `target` is "host", "aarch64", "cuda", "opencl", or a list
    such as "x86-64-v3,x86-64-v4". `tuning` names a file that `flambeau tune` wrote. `quantize` is
    "int16", "int8", "int4", "w8a8" or "w4a8", and `keep` has patterns such as "encoder.*.output"
    for the modules that it is to leave alone. `prefer="size"` makes a smaller file, with slower 3x3
    convolutions. `operators` defines custom operators, by names such as "mylib::op", as functions
    written in `flambeau.nn`. `shapes` has the usual shapes of an ONNX model's inputs, by name. The
    code is tuned for them, and other sizes still run. `assets` are files to store with the
    model, such as its labels.

    With `max_error`, each layer gets the fastest format that keeps every output's relative error
    within that bound on `samples`. These are real inputs, each a tuple of arguments or a dict
    of them by name. By default the example is the only one.
    With "int4" or "w4a8", the samples calibrate the rounding.
    """
    from flambeau import _compiler

    settings = Settings(target, precision, threads, tuning, quantize, keep, prefer, assets)
    files: list[Path] = []
    calls = _calls(model, example_args, kwargs, samples, max_error)
    max_error = None if max_error is None else float(max_error)

    def read(source: object) -> _compiler.Module:
        is_file = isinstance(source, str | os.PathLike)
        if shapes is not None and not (is_file and _compiler.is_onnx_model(source)):
            raise InputError("shapes is for an ONNX model; an export has examples of its own")
        if not isinstance(source, str | os.PathLike):
            from flambeau import _export

            program = _export.exported(source, example_args, kwargs, dynamic_shapes, probes=True)
            return _export.import_program(program, operators or {}, files)
        if example_args is not None or kwargs is not None or dynamic_shapes is not None:
            raise InputError("a file is exported already, and takes no example arguments")
        if operators:
            raise InputError("a file lacks the schemas of custom operators; pass the program")
        return _compiler.read_module(source, _checked_shapes(shapes or {}))

    if not isinstance(model, Mapping):
        methods = [read(model)]
    elif not model or not all(isinstance(name, str) for name in model):
        raise InputError('name each method: compile({"encode": program, "step": other})')
    else:
        methods = _compiler.as_methods([(name, read(source)) for name, source in model.items()])
    compiled = build(methods, settings, files, calls, max_error)
    if note := options(Settings(prefer=prefer)).note_on_growth(compiled._native):
        warnings.warn(note, stacklevel=3)
    return compiled


def _checked_shapes(shapes: Any) -> dict[str, list[int]]:
    try:
        return {str(name): list(map(operator.index, shape)) for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise InputError(f'expected shapes such as {{"x": (1, 128)}}, got {shapes!r}') from None


def _calls(
    model: Any, args: Any, kwargs: dict[str, Any] | None, samples: Any, max_error: Any
) -> list[Sample] | None:
    if not isinstance(max_error, numbers.Real | None) or isinstance(max_error, bool):
        raise InputError(f"expected max_error to be a number, got {max_error!r}")
    if samples is None and max_error is None:
        return None
    if isinstance(model, Mapping):
        if not isinstance(samples, Mapping) or samples.keys() != model.keys():
            raise InputError(
                f"expected samples to have calls for each of the methods {list(model)}"
            )
        return [call for name in samples for call in samples_of(name, samples[name], None)]
    if args is None and kwargs is None:
        args, kwargs = getattr(model, "example_inputs", None) or (None, None)
    if samples is not None:
        return samples_of("forward", samples, kwargs)
    if args is None and kwargs is None:
        raise InputError("max_error needs real inputs to measure on: pass samples")
    (example,) = samples_of("forward", [() if args is None else args], None)
    return [Sample(example.method, example.args, kwargs or {})]


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    verify: bool = True,
    mmap: bool = False,
) -> Model:
    """Loads a `.flam` file, which holds native code: load only what you trust.

    All of it is read into memory and checked for damage. With `verify=False`, the weights are not
    checked. With `mmap=True` they stay in the file, so that processes share one copy; the file may
    then be replaced or deleted, but must not be written to in place, as `cp` does.
    """
    return Model(_runtime.Model.load(path, thread_count(threads), verify, mmap), threads)


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Lets PyTorch rewrite the operators that Flambeau has no converter for.

    Weights that torchao has wrapped become plain tensors. `compile` does all this itself. Call it
    before `torch.export.save` to use the command line.
    """
    from torch.export import ExportedProgram

    from flambeau import _export

    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram, got {type(program).__name__}")
    return _export.decompose(program)[0]
