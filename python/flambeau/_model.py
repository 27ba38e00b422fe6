"""Compiled models, and the sessions that run them."""

from __future__ import annotations

import os
import threading
from typing import Any

from flambeau import _runtime
from flambeau._signature import Signature


class Session:
    """Working memory and state of its own, over a model's code and weights.

    Calls from several threads take turns.
    """

    def __init__(self, model: Model) -> None:
        self._native = _runtime.Session(model._native)
        self._signature = model._signature
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, as_numpy = self._signature.flatten(args, kwargs)
        with self._lock:
            results = self._native.run(arrays, as_numpy)
        return self._signature.nest(results, as_numpy)

    def reset(self) -> None:
        """Gives every buffer that the model writes to its first value again."""
        with self._lock:
            self._native.reset()


class Model:
    """Made by `compile` or `load`, and called as the exported `forward` was.

    Any number of threads may call it at once. If it has state, they share that and take turns.
    """

    def __init__(self, native: _runtime.Model) -> None:
        self._native = native
        self._signature = Signature(native)
        self._stateful = Session(self) if native.has_state else None
        self._idle: list[Session] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._stateful:
            return self._stateful(*args, **kwargs)
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(self)
        try:
            return session(*args, **kwargs)
        finally:
            self._idle.append(session)

    def session(self) -> Session:
        """A new session, whose state starts from the exported values."""
        return Session(self)

    def reset(self) -> None:
        """Resets the state that plain calls share."""
        if self._stateful:
            self._stateful.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the `.flam` file. It holds the exported state, not the current one."""
        self._native.save(path)
