"""What all requests share, and the routes that only read it."""

from __future__ import annotations

import json
import secrets
import time
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response

from flambeau._errors import InputError
from flambeau.llm._llm import LLM
from flambeau.llm.serve._driver import Driver
from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._metrics import Metrics


@dataclass(frozen=True)
class Limits:
    max_batch: int = 32
    max_queue: int = 128
    max_body_bytes: int = 2 << 20

    def __post_init__(self) -> None:
        if min(self.max_batch, self.max_queue + 1, self.max_body_bytes) < 1:
            raise InputError(
                "max_batch and max_body_bytes must be positive, and max_queue not negative"
            )


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


class Service:
    def __init__(self, llm: LLM, name: str, api_key: str | None, limits: Limits) -> None:
        if llm._settings.speech or not llm._has_tokenizer:
            raise InputError("the server needs a model of text, with its tokenizer")
        if api_key == "":
            raise InputError("the API key is empty")
        self.llm, self.name, self.limits, self.text = llm, name, limits, llm._text
        self.driver, self.metrics = Driver(llm._engine), Metrics(llm)
        self.replies = 0  # Those that run or wait.
        self._key, self._created = api_key, int(time.time())

    def authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    def require_model(self, name: str | None) -> None:
        if name and name not in (self.name, PurePath(self.name).name, PurePath(self.name).stem):
            message = f"there is no model {name!r:.80}; this server has {self.name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def reserve(self, replies: int) -> None:
        most = self.limits.max_batch + self.limits.max_queue
        if replies > most:
            raise ApiError(400, f"a request may ask for {most} replies, not {replies}", param="n")
        if self.replies + replies > most:
            raise ApiError(
                429, f"the queue is full: the server holds {most} replies at most", "queue_full"
            )
        self.replies += replies

    async def models(self, request: Request) -> Response:
        self.authorise(request)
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
