"""Runs a model's steps on a thread, and wakes the coroutines whose requests have new output."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from flambeau import _runtime


class Driver:
    """Everything here but `_take_steps` runs on the event loop."""

    def __init__(self, engine: _runtime.Engine | _runtime.Encoder) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "flambeau-engine")
        self._waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._is_driving = False

    async def wait(self, has_output: Callable[[], bool]) -> None:
        """It may return before there is any output."""
        self._drive()
        if has_output():
            return await asyncio.sleep(0)  # Yield, so that a backlog does not starve others.
        woken = asyncio.get_running_loop().create_future()
        self._waiting[woken] = has_output
        try:
            await woken
        finally:
            del self._waiting[woken]

    def _drive(self) -> None:
        if not self._is_driving:
            self._is_driving, loop = True, asyncio.get_running_loop()
            loop.run_in_executor(self._thread, self._take_steps, loop).add_done_callback(self._end)

    def _take_steps(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._engine.step():
            loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for woken, has_output in self._waiting.items():
            if not woken.done() and has_output():
                woken.set_result(None)

    def _end(self, steps: asyncio.Future[None]) -> None:
        """Wakes every waiter, since one may have arrived just as the engine ran out of work."""
        self._is_driving = False
        for woken in self._waiting:
            if not woken.done():
                failure = steps.exception()
                woken.set_exception(failure) if failure else woken.set_result(None)
