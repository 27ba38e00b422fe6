"""What all requests share, and the routes that only read it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import PurePath

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response

from flambeau._errors import InputError
from flambeau.llm._engine import TextEngine
from flambeau.llm.serve._bodies import Bodies
from flambeau.llm.serve._driver import Driver
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._metrics import Metrics
from flambeau.llm.serve._replies import Replies
from flambeau.llm.serve._schema_lanes import SchemaLanes
from flambeau.llm.serve._settings import Settings


class Service:
    def __init__(self, engine: TextEngine, name: str, settings: Settings) -> None:
        if engine.settings.speech or not engine.has_tokenizer:
            raise InputError("the server needs a model of text, with its tokenizer")
        self.engine, self.name, self.settings = engine, name, settings
        self.driver, self.metrics = Driver(engine.native), Metrics(engine)
        self._admitted: set[Replies] = set()
        self.bodies = Bodies(settings.max_body_bytes)
        self.schema_lanes = SchemaLanes(settings.max_replies)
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
            message = f"the queue is full: the server holds {most} replies at most"
            raise ApiError(429, message, "queue_full")
        self._admitted.add(replies)
        try:
            yield
        finally:
            self._admitted.remove(replies)
            replies.cancel()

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
