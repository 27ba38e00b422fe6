"""transformers, and the errors of reading files through it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from flambeau._errors import Error, FormatError

library: Any = transformers  # Its annotations do not cover these calls.


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Those of transformers and safetensors have no common base.
        raise FormatError(f"cannot read {what}: {first_line(error)}") from error
