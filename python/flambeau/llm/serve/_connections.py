"""Runs the application under uvicorn, and closes the connections that would hold it up."""

from __future__ import annotations

import asyncio
import functools
import resource
import socket
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from flambeau.llm.serve._settings import Timeouts

_MOST_CONNECTIONS = 2048
_SILENCES_IN_A_REQUEST = 6  # Sending a whole request may take this many times `silence_seconds`.


def run(app: ASGIApp, listener: socket.socket, timeouts: Timeouts) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    protocol: Any = functools.partial(_Connection, timeouts)
    drain: Any = timeouts.drain_seconds
    config = uvicorn.Config(
        app, http=protocol, ws="none", log_level="error", timeout_graceful_shutdown=drain
    )
    uvicorn.Server(config).run([listener])


class _Connection(H11Protocol):
    def __init__(self, timeouts: Timeouts, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeouts = timeouts
        # When the wait for this request began, the client last sent, and the client last read.
        self._began = self._sent = self._read = self.loop.time()
        self._unread_bytes = 0

    @property
    def _awaits_request(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.connections) > min(_MOST_CONNECTIONS, most_files // 2):
            idle = (x for x in self.connections if isinstance(x, _Connection) and x._awaits_request)
            quietest = min(idle, key=lambda each: each._sent)
            self.connections.discard(quietest)
            quietest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._sent = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._began = self._sent = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read = self.loop.time()
        super().resume_writing()

    def shutdown(self) -> None:
        if self.conn.their_state is h11.SEND_BODY:
            self.transport.abort()
        else:
            super().shutdown()

    def _watch(self) -> None:
        now = self.loop.time()
        silence, stall = self._timeouts.silence_seconds, self._timeouts.stall_seconds
        unread = self.transport.get_write_buffer_size()
        if unread == 0 or unread < self._unread_bytes:
            self._read = now
        self._unread_bytes = unread
        deadline = min(self._sent + silence, self._began + _SILENCES_IN_A_REQUEST * silence)
        if now > self._read + stall or (unread == 0 and self._awaits_request and now > deadline):
            self.transport.abort()
        self._next_look = self.loop.call_later(min(silence, stall) / 10, self._watch)
