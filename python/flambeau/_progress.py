"""Shows a status line during long work, if standard error is a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 1.0
_line = threading.Lock()  # Held by the outermost `progress`.
_stage = [""]


def report(stage: str, done: float) -> None:
    """The compiler calls this with what it is doing, and the share of that which is done."""
    _stage[0] = f" ({stage}{f', {done:.0%}' if done else ''})"


@contextmanager
def progress(work: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty() and _line.acquire(blocking=False)):
        yield
        return
    done, _stage[0] = threading.Event(), ""
    thread = threading.Thread(target=_show, args=(work, done), daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        _line.release()
        thread.join()


def _show(work: str, done: threading.Event) -> None:
    start, wait = time.monotonic(), _PATIENCE_SECONDS
    while not done.wait(wait):
        _write(f"{work}: {time.monotonic() - start:.0f} s{_stage[0]}")
        wait = 0.25
    if wait != _PATIENCE_SECONDS:
        _write("")


def _write(text: str) -> None:
    print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
