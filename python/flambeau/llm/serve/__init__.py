"""An OpenAI-compatible server for a language model. See docs/serving.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

try:
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.middleware import Middleware
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route
    from starlette.types import Receive, Scope, Send
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install Flambeau's extra 'serve'") from None

from flambeau._errors import InputError
from flambeau.llm._llm import LLM
from flambeau.llm.serve._access import Access
from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._handler import RequestHandler
from flambeau.llm.serve._requests import Body, ChatBody, CompletionBody
from flambeau.llm.serve._service import Service
from flambeau.llm.serve._settings import Settings

__all__ = ["create_app"]


def create_app(llm: LLM, name: str, *, api_key: str | None = None, **settings: Any) -> Starlette:
    """The server as an ASGI application. Clients refer to the model as `name`.

    With an `api_key`, every route but /health asks for it. The settings are the command's flags,
    such as `max_batch=8` or `allow_origin=["https://a.example"]`.
    """
    if api_key == "":
        raise InputError("the API key is empty")
    service = Service(llm.engine, name, Settings(**settings))
    routes = [
        Route("/v1/chat/completions", _Completions(service, ChatBody), methods=["POST"]),
        Route("/v1/completions", _Completions(service, CompletionBody), methods=["POST"]),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.models),
        Route("/health", service.health),
        Route("/metrics", service.show_metrics),
    ]

    async def refuse(_: Request, error: Exception) -> Response:
        return ApiError.of(error).response()

    return Starlette(
        routes=routes,
        middleware=[Middleware(Access, api_key, service.settings)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )


@dataclass
class _Completions:
    """The ASGI application of one route."""

    service: Service
    kind: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = RequestHandler(self.service, Request(scope, receive), send)
        status = await exchange.run(self.kind)
        self.service.metrics.requests.labels(status).inc()
