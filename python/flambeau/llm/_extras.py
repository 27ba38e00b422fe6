"""Says which of the package's extras to install, when a module is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name is None:  # An inner block has named its own extra.
            raise
        raise ModuleNotFoundError(
            f"{error}; install Flambeau's extra '{extra}', as in: pip install '.[{extra}]'"
        ) from None
