"""A line on a terminal while long work goes on, and nothing in a pipe."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(work: str) -> Iterator[None]:
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        while sys.stderr.isatty() and not done.wait(0.25):
            print(
                f"\r{work}: {time.monotonic() - start:.0f} s\033[K",
                end="",
                file=sys.stderr,
                flush=True,
            )
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
