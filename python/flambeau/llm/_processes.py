"""A fork may cut off a step, so a child process needs an engine of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def one_for_each_process(make: Callable[[], T]) -> Callable[[], T]:
    """It makes this process's at once. It takes no lock, since a fork could leave that held."""
    made = {os.getpid(): make()}
    return lambda: made.get(os.getpid()) or made.setdefault(os.getpid(), make())
