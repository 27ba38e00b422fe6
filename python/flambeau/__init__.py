"""Flambeau compiles PyTorch models to native code.

The names in `__all__` are the public API. Every module here starts with `_`, and is internal.
"""

from flambeau._api import compile, decompose, load
from flambeau._errors import Error, FormatError, InputError, UnsupportedError
from flambeau._model import Model, Session

__all__ = [
    "Error",
    "FormatError",
    "InputError",
    "Model",
    "Session",
    "UnsupportedError",
    "compile",
    "decompose",
    "load",
]
