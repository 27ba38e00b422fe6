"""A server for language models, encoders and Whisper, by OpenAI's API. See docs/serving.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flambeau._errors import InputError
from flambeau.llm._extras import needing
from flambeau.llm._llm import LLM

with needing("serve"):
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.middleware import Middleware
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    from flambeau.llm.serve import _encoding, _generation, _messages, _responses, _tokens
    from flambeau.llm.serve._access import Access
    from flambeau.llm.serve._errors import ApiError
    from flambeau.llm.serve._exchange import Endpoint
    from flambeau.llm.serve._page import page
    from flambeau.llm.serve._service import Service
    from flambeau.llm.serve._settings import Settings
    from flambeau.llm.serve._transcription import Transcription

__all__ = ["create_app"]

_OF_JSON = {
    "/v1/chat/completions": _generation.chat_completions,
    "/v1/completions": _generation.completions,
    "/v1/responses": _responses.responses,
    "/v1/messages": _messages.messages,
    "/v1/messages/count_tokens": _messages.count_tokens,
    "/v1/embeddings": _encoding.embeddings,
    "/v1/rerank": _encoding.rerank,
    "/classify": _encoding.classify,
    "/tokenize": _tokens.tokenize,
    "/detokenize": _tokens.detokenize,
}


def create_app(
    llm: LLM | Mapping[str, LLM],
    name: str | None = None,
    *,
    api_key: str | None = None,
    **settings: Any,
) -> Starlette:
    """The server as an ASGI application, for one model and its `name`, or for a dict of models.

    With an `api_key`, every route but / and /health asks for it. The settings are the command's
    flags, such as `max_batch=8` or `allow_origin=["https://a.example"]`.
    """
    if api_key == "":
        raise InputError("the API key is empty")
    if isinstance(llm, LLM) == (name is None) or not llm:
        raise InputError("expected a model and its name, or a dict of models by their names")
    service = Service({str(name): llm} if isinstance(llm, LLM) else llm, Settings(**settings))
    speech = Transcription()
    endpoints = {path: Endpoint(service, service.bodies, x) for path, x in _OF_JSON.items()}
    for path, serve in ("transcriptions", speech.transcribe), ("translations", speech.translate):
        endpoints[f"/v1/audio/{path}"] = Endpoint(service, service.audio_bodies, serve)
    routes = [
        *(Route(path, x, methods=["POST"]) for path, x in endpoints.items()),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.models),
        Route("/health", service.health),
        Route("/metrics", service.show_metrics),
        Route("/", page),
    ]

    async def refuse(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response(request.scope["path"])

    return Starlette(
        routes=routes,
        middleware=[Middleware(Access, api_key, service.settings)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )
