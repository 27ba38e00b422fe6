"""Modules, and their parameters."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flambeau import _compiler
from flambeau._errors import FormatError, InputError
from flambeau.nn._expr import native_expr
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import current


def to_constant(name: str, data: Any) -> _compiler.Constant:
    """From a NumPy array or a torch tensor, which is borrowed if it is contiguous."""
    if isinstance(data, _compiler.Constant):
        return data
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.Tensor):
        dtype = str(data.dtype).removeprefix("torch.")
        raw = data.detach().cpu().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy()
    else:
        data = np.asarray(data)
        dtype = data.dtype.name
        raw = np.ascontiguousarray(data, data.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
    kind = _compiler.TensorType(dtype, list(map(native_expr, data.shape)))
    return _compiler.Constant(name, kind, raw)


class Parameter(Tensor):
    """A weight. It gets its data from `load_state_dict`, or from `data`."""

    __hash__ = object.__hash__

    def __init__(self, shape: Sequence[int], dtype: str = "float32", data: Any = None) -> None:
        self._shape, self._dtype = tuple(shape), dtype
        self._stored = None if data is None else self._checked("data", data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def _native(self) -> _compiler.Tensor:
        trace = current()
        if self._stored is None:
            name = trace.paths.get(id(self), repr(self))
            raise InputError(f"the parameter '{name}' has no data; call load_state_dict first")
        if self not in trace.weights:
            trace.weights[self] = trace.own_method().weight(self._stored, self._dtype)
        return trace.weights[self]

    def _checked(self, name: str, data: Any) -> _compiler.Constant:
        constant = to_constant(name, data)
        if tuple(constant.shape) != self._shape:
            raise InputError(
                f"'{name}': expected the shape {list(self._shape)}, got {constant.shape}"
            )
        if constant.dtype != self._dtype and not (
            "float" in constant.dtype and "float" in self._dtype
        ):
            raise InputError(f"'{name}': expected the dtype {self._dtype}, got {constant.dtype}")
        return constant


class Module:
    """Its attributes hold its parameters and submodules. Calling it calls `forward`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        outer, trace.path = trace.path, trace.paths.get(id(self), trace.path)
        try:
            return self.forward(*args, **kwargs)
        finally:
            trace.path = outer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(f"{type(self).__name__} has no forward")

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once for each of its names."""
        return ((name, x) for name, x in self._descendants("") if isinstance(x, Parameter))

    def load_state_dict(
        self, weights: Mapping[str, Any] | str | os.PathLike[str], strict: bool = True
    ) -> None:
        """From arrays or tensors by name, a safetensors file, or a folder of such files.

        Floats of another width are converted. If strict, every parameter must be there, and nothing
        else. After an error, no parameter has changed.
        """
        given = weights if isinstance(weights, Mapping) else _read_files(Path(weights))
        own = dict(self.named_parameters())
        found = {p: p._checked(name, given[name]) for name, p in own.items() if name in given}
        missing = [name for name, parameter in own.items() if parameter not in found]
        unknown = [name for name in given if name not in own]
        if strict and (missing or unknown):
            raise InputError(
                f"the weights do not fit: {missing} are missing, {unknown} are unknown"
            )
        for parameter, constant in found.items():
            parameter._stored = constant

    def _children(self) -> Iterable[tuple[str, object]]:
        return vars(self).items()

    def _descendants(self, prefix: str) -> Iterator[tuple[str, Module | Parameter]]:
        for name, child in self._children():
            if isinstance(child, Module | Parameter):
                yield prefix + name, child
            if isinstance(child, Module):
                yield from child._descendants(f"{prefix}{name}.")


class ModuleList(Module, list[Module]):
    """A list whose modules are named by their positions."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        list.__init__(self, modules)

    def _children(self) -> Iterable[tuple[str, object]]:
        return ((str(position), module) for position, module in enumerate(self))


def _read_files(path: Path) -> dict[str, _compiler.Constant]:
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise FormatError(f"{path} holds no safetensors file")
    return {name: x for file in files for name, x in _compiler.read_safetensors(file).items()}
