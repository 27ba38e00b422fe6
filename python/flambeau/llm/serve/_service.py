"""What all requests share, and the routes that only read it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import TypeVar

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response

from flambeau._errors import InputError
from flambeau.llm._engine import TextEngine
from flambeau.llm.serve._driver import Driver
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._metrics import Metrics
from flambeau.llm.serve._replies import Replies
from flambeau.llm.serve._settings import Settings

Result = TypeVar("Result")

_SMALL_BODY_BYTES = 64 << 10  # A body of up to this size is always read.
_MOST_LARGE_BODIES = 64  # All others together may take so many times `max_body_bytes`.
_SMALL_SCHEMA_BYTES = 16 << 10


class Service:
    def __init__(self, engine: TextEngine, name: str, settings: Settings) -> None:
        if engine.settings.speech or not engine.has_tokenizer:
            raise InputError("the server needs a model of text, with its tokenizer")
        self.engine, self.name, self.settings = engine, name, settings
        self.driver, self.metrics = Driver(engine.native), Metrics(engine)
        self._admitted: set[Replies] = set()
        self._body_bytes = self._schemas = 0
        self._schema_threads = [ThreadPoolExecutor(1, "flambeau-schemas") for _ in range(2)]
        self._created = int(time.time())

    def require_model(self, name: str | None) -> None:
        if name and name not in (self.name, PurePath(self.name).name, PurePath(self.name).stem):
            message = f"there is no model {name!r:.80}; this server has {self.name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    @contextlib.contextmanager
    def admit(self, replies: Replies) -> Iterator[None]:
        """However the request ends, its places and its pages are freed."""
        most = self.settings.max_replies
        if sum(each.places for each in self._admitted) + replies.places > most:
            raise _busy(f"the queue is full: the server holds {most} replies at most")
        self._admitted.add(replies)
        try:
            yield
        finally:
            self._admitted.remove(replies)
            replies.cancel()

    @contextlib.contextmanager
    def room_for_body(self, size: int) -> Iterator[None]:
        size = size if size > _SMALL_BODY_BYTES else 0
        if self._body_bytes + size > _MOST_LARGE_BODIES * self.settings.max_body_bytes:
            raise _busy("too many large requests are being read")
        self._body_bytes += size
        try:
            yield
        finally:
            self._body_bytes -= size

    async def work_on_schema(self, schema: str, work: Callable[[], Result]) -> Result:
        """Large schemas have a thread of their own, so that they do not hold up the small ones."""
        if self._schemas >= self.settings.max_replies:
            raise _busy("too many JSON schemas are waiting to be compiled")
        self._schemas += 1
        try:
            thread = self._schema_threads[len(schema) > _SMALL_SCHEMA_BYTES]
            return await asyncio.wrap_future(thread.submit(work))
        finally:
            self._schemas -= 1

    async def models(self, request: Request) -> Response:
        self.require_model(request.path_params.get("name"))
        model = {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "flambeau",
        }
        return json_response(
            model if "name" in request.path_params else {"object": "list", "data": [model]}
        )

    async def health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def show_metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def _busy(message: str) -> ApiError:
    return ApiError(429, message, "queue_full")
