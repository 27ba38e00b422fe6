"""Compiled models, and the sessions that run them."""

from __future__ import annotations

import numbers
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._signature import Signature

T = TypeVar("T")


class _Methods:
    """Calls go to the method `forward`, and each other method is an attribute."""

    _signatures: dict[str, Signature]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signatures.get("forward")
        if signature is None:
            raise InputError(f"the model has no forward; call {' or '.join(self._signatures)}")
        return self._call(signature, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        methods = vars(self).get("_signatures", {})
        if name not in methods:
            raise AttributeError(f"the model has no method '{name}'; it has {', '.join(methods)}")
        return partial(self._call, methods[name])

    def _call(self, signature: Signature, /, *args: Any, **kwargs: Any) -> Any:
        arrays, as_numpy = signature.flatten(args, kwargs)
        return signature.nest(self._run(signature, arrays, as_numpy), as_numpy)

    def _run(self, signature: Signature, arrays: list[Any], as_numpy: bool) -> list[Any]:
        raise NotImplementedError


class Session(_Methods):
    """Working memory and state of its own, over a model's code and weights.

    Calls from several threads take turns.
    """

    def __init__(self, model: Model, seed: int | None = None) -> None:
        if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**64):
            raise InputError(f"expected a seed between 0 and 2**64 - 1, got {seed!r}")
        self._seed = None if seed is None else int(seed)
        self._source = model._native, model._threads  # Not the model, which would make a cycle.
        self._native = _runtime.Session(model._native)
        self._native.set_random(self._seed, 0)
        self._signatures = model._signatures
        self._lock = threading.RLock()
        self._is_busy = self._is_poisoned = False
        self._is_cuda = model._is_cuda
        _sessions.add(self)

    def reset(self) -> None:
        """Restores the initial value of every buffer that the model writes to.

        The random numbers also restart from the seed.
        """
        self._in_turn(lambda: self._native.reset(), replaces_state=True)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._in_turn(lambda: (self._native.state(), self._native.draws))
        return Session, (Model(*self._source), self._seed), state

    def __setstate__(self, state: list[bytes] | tuple[list[bytes], int]) -> None:
        buffers, draws = state if isinstance(state, tuple) else (state, 0)

        def restore() -> None:
            self._native.set_state(buffers)
            self._native.set_random(self._seed, draws)

        self._in_turn(restore, replaces_state=True)

    def _state(self) -> list[bytes]:
        return self._in_turn(lambda: self._native.state())

    def _run(self, signature: Signature, arrays: list[Any], as_numpy: bool) -> list[Any]:
        def run() -> list[Any]:
            if self._is_cuda:
                self._native.set_stream(_current_stream())
            return self._native.run(signature.position, arrays, as_numpy)

        return self._in_turn(run)

    def _in_turn(self, action: Callable[[], T], replaces_state: bool = False) -> T:
        with self._lock:
            if self._is_busy:
                raise InputError("a signal handler cannot use the session whose call it interrupts")
            if self._is_poisoned and not replaces_state:
                raise InputError(
                    "the process was forked during a call, which may have partly updated the "
                    "state: call reset() before the next call"
                )
            try:
                self._is_busy = True
                result = action()
                self._is_poisoned = False
                return result
            finally:
                self._is_busy = False

    def _recover_from_fork(self) -> None:
        """In a forked child, another thread's call is cut off and never releases the lock."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock = threading.RLock()
        if self._is_busy:
            # The native session may be half updated, so replace it. The cut-off call still refers
            # to the old one, which is therefore never freed.
            draws, self._native = self._native.draws, _runtime.Session(self._source[0])
            self._native.set_random(self._seed, draws)
            self._is_busy, self._is_poisoned = False, self._source[0].has_state


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _recover_sessions() -> None:
    for session in list(_sessions):
        session._recover_from_fork()


os.register_at_fork(after_in_child=_recover_sessions)


def _current_stream() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_stream(0).cuda_stream if torch and torch.cuda.is_initialized() else 0


class Model(_Methods):
    """Made by `compile` or `load`, and called as the exported `forward` was.

    Any number of threads may call it at once. If it has state, they share that state and run one at
    a time. A pickle holds its code, its weights and its current state.
    """

    def __init__(self, native: _runtime.Model, threads: int | None) -> None:
        self._native, self._threads = native, threads
        self._signatures = {
            "forward" if function.name == "main" else function.name: Signature(function, position)
            for position, function in enumerate(native.functions)
        }
        self._has_state = native.has_state
        self._shared: list[Session] = []  # Created by the first call, since it needs the device.
        self._is_cuda = native.target == "cuda"
        self._idle: dict[int, list[Session]] = {}  # By stream, so that none waits for another.

    def session(self, seed: int | None = None) -> Session:
        """A new session, whose state starts from the exported values.

        A `seed` fixes the random numbers of its calls. Without one they differ on every run.
        """
        return Session(self, seed)

    def reset(self) -> None:
        """Resets the state shared by calls on the model itself, as opposed to its sessions."""
        if self._shared:
            self._shared_session().reset()

    def asset(self, name: str) -> bytes:
        """Bytes that were stored with the model."""
        data = self._native.asset(name)
        if data is None:
            raise InputError(f"the model has no asset {name!r}")
        return data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the `.flam` file. It holds the exported state, not the current one."""
        self._native.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._shared_session()._state() if self._shared else None
        return _from_bytes, (self._native.to_bytes(), self._threads), state

    def __setstate__(self, state: list[bytes]) -> None:
        self._shared_session().__setstate__(state)

    def _shared_session(self) -> Session:
        """Takes no lock, since a fork could leave it held. If threads race, the first one wins."""
        if not self._shared:
            self._shared.append(Session(self))
            del self._shared[1:]
        return self._shared[0]

    def _run(self, signature: Signature, arrays: list[Any], as_numpy: bool) -> list[Any]:
        if self._has_state:
            return self._shared_session()._run(signature, arrays, as_numpy)
        idle = self._idle.setdefault(_current_stream() if self._is_cuda else 0, [])
        try:
            session = idle.pop()
        except IndexError:
            session = Session(self)
        try:
            return session._run(signature, arrays, as_numpy)
        finally:
            idle.append(session)


def device_name(model: Model) -> str:
    """What the model runs on: "cpu", or the name that the GPU's driver gives it."""
    return model._native.device


def call_with_capsules(
    target: Model | Session, method: str, args: tuple[Any, ...], capsules: list[Any]
) -> tuple[Signature, list[Any]]:
    """Calls a method whose last inputs, which its signature leaves out, are DLPack capsules.

    The results are capsules too, for the signature to nest.
    """
    signature = target._signatures[method]
    arrays, _ = signature.flatten(args, {})
    return signature, target._run(signature, arrays + capsules, as_numpy=False)


def _from_bytes(artifact: bytes, threads: int | None) -> Model:
    """Pickles refer to this function by name."""
    return Model(_runtime.Model.from_bytes(artifact, threads or 0), threads)
