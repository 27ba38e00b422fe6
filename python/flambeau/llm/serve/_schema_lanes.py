"""Runs the work on JSON schemas so that slow schemas do not hold up the quick ones."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from flambeau.llm._schema_process import MOST_SECONDS
from flambeau.llm.serve._errors import ApiError

Result = TypeVar("Result")

_QUICK_SECONDS = 0.25
_MOST_SLOW_SCHEMAS = 8


class SchemaLanes:
    """Work first gets a short time in the quick lane. On a timeout it restarts in the slow lane."""

    def __init__(self, most_waiting: int) -> None:
        self._quick = _Lane(_QUICK_SECONDS, most_waiting)
        self._slow = _Lane(MOST_SECONDS, _MOST_SLOW_SCHEMAS)

    async def run(self, work: Callable[[float], Result]) -> Result:
        """`work` is told how many seconds of CPU time it may take."""
        with contextlib.suppress(TimeoutError):
            return await self._quick.run(work)
        return await self._slow.run(work)


class _Lane:
    def __init__(self, seconds: float, places: int) -> None:
        self._seconds, self._places = seconds, places
        self._thread = ThreadPoolExecutor(1, "flambeau-schemas")

    async def run(self, work: Callable[[float], Result]) -> Result:
        if not self._places:
            raise ApiError(429, "too many JSON schemas are waiting to be compiled", "queue_full")
        self._places -= 1
        try:
            return await asyncio.wrap_future(self._thread.submit(work, self._seconds))
        finally:
            self._places += 1
