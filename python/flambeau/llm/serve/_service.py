"""What all requests share, and the routes that only read it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response

from flambeau._errors import InputError
from flambeau.llm._llm import LLM
from flambeau.llm.serve._bodies import Bodies
from flambeau.llm.serve._driver import Driver
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._metrics import Metrics
from flambeau.llm.serve._schema_lanes import SchemaLanes
from flambeau.llm.serve._settings import Settings


class Served(NamedTuple):
    name: str
    llm: LLM
    part: Any
    """Its TextEngine or its TextEncoder."""
    driver: Driver


class Load(Protocol):
    @property
    def places(self) -> int:
        """How many of the server's places, in the batch or the queue, a request uses now."""


class _OnePlace:
    places = 1


class Service:
    def __init__(self, models: Mapping[str, LLM], settings: Settings) -> None:
        self.settings, self._models = settings, list[Served]()
        for name, llm in models.items():
            part = llm.part_for(llm.tasks[0])
            if not part.has_tokenizer:
                raise InputError(f"the server needs a model with its tokenizer, which {name} lacks")
            self._models.append(Served(name, llm, part, Driver(part.native)))
        self.metrics = Metrics(list(models.values()))
        self._admitted: set[Load] = set()
        self.bodies = Bodies(settings.max_body_bytes or 2 << 20, most_large=64)
        self.audio_bodies = Bodies(settings.max_body_bytes or 25 << 20, most_large=8)
        self.schema_lanes = SchemaLanes(settings.max_replies)
        self.image_threads = ThreadPoolExecutor(2, "flambeau-images")
        """An image may take seconds to encode, which must not hold up prompts that have none."""
        self._created = int(time.time())

    def model_for(self, name: str | None, task: str | None) -> Served:
        """With no name, it is the first that can do the task."""
        named = [x for x in self._models if x.name == name] or [
            x
            for x in self._models
            if not name or name in (PurePath(x.name).name, PurePath(x.name).stem)
        ]
        if not named:
            known = ", ".join(repr(x.name) for x in self._models)
            message = f"there is no model {name!r:.80}; this server has {known}"
            raise ApiError(404, message, "model_not_found", "model")
        served = next((x for x in named if task in x.llm.tasks), named[0])
        served.llm.part_for(task or served.llm.tasks[0])
        return served

    @contextlib.contextmanager
    def admit(self, load: Load | None = None) -> Iterator[None]:
        """By default a request takes one place."""
        load, most = load or _OnePlace(), self.settings.max_replies
        if sum(each.places for each in self._admitted) + load.places > most:
            message = f"the queue is full: the server holds {most} replies at most"
            raise ApiError(429, message, "queue_full")
        self._admitted.add(load)
        try:
            yield
        finally:
            self._admitted.remove(load)

    async def models(self, request: Request) -> Response:
        def described(x: Served) -> dict[str, Any]:
            usual = {"object": "model", "created": self._created, "owned_by": "flambeau"}
            return {"id": x.name, **usual, "tasks": x.llm.tasks}

        if "name" in request.path_params:
            return json_response(described(self.model_for(request.path_params["name"], None)))
        return json_response({"object": "list", "data": list(map(described, self._models))})

    async def health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def show_metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
