"""Reads the bodies of requests within a bound on their memory."""

from __future__ import annotations

from starlette.requests import Request

from flambeau.llm.serve._errors import ApiError

_SMALL_BYTES = 64 << 10  # A body of up to this size is never dropped.


class Bodies:
    """When too many large bodies are unfinished, the oldest is dropped to make room."""

    def __init__(self, most_bytes: int, most_large: int) -> None:
        self._most_bytes, self._most_large = most_bytes, most_large
        self._large: dict[int, bytearray] = {}  # Keyed by `id`, the oldest first.

    async def read(self, request: Request) -> bytearray:
        self._require_room(int(request.headers.get("content-length", 0)))
        data, size = bytearray(), 0
        try:
            async for piece in request.stream():
                if len(data) < size:
                    raise ApiError(429, "too many large requests are being read", "queue_full")
                size += len(piece)
                self._require_room(size)
                data += piece
                if size > _SMALL_BYTES and id(data) not in self._large:
                    self._add(data)
        finally:
            self._large.pop(id(data), None)
        return data

    def _require_room(self, size: int) -> None:
        if size > self._most_bytes:
            message = f"the body is larger than {self._most_bytes} bytes"
            raise ApiError(413, message, "request_too_large")

    def _add(self, data: bytearray) -> None:
        if len(self._large) == self._most_large:
            self._large.pop(next(iter(self._large))).clear()
        self._large[id(data)] = data
