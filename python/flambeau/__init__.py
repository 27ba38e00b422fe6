"""Flambeau compiles PyTorch and ONNX models to native code.

The names in `__all__` are the public API, with those of `flambeau.nn`, `flambeau.llm` and
`flambeau.onnx`. A module whose name starts with `_` is internal.
"""

import importlib
from types import ModuleType

from flambeau._api import compile, decompose, load
from flambeau._errors import Error, FormatError, InputError, UnsupportedError
from flambeau._model import Model, Session, device_name
from flambeau._verify import Difference, QuantisationReport, verify

__all__ = [
    "Difference",
    "Error",
    "FormatError",
    "InputError",
    "Model",
    "QuantisationReport",
    "Session",
    "UnsupportedError",
    "compile",
    "decompose",
    "device_name",
    "load",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("nn", "llm", "onnx"):
        raise AttributeError(f"module 'flambeau' has no attribute '{name}'")
    return importlib.import_module(f"flambeau.{name}")
