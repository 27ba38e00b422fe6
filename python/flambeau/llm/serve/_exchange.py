"""One request and its answer, on any route that runs a model."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from flambeau.llm.serve._bodies import Bodies
from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._fields import Closed
from flambeau.llm.serve._form import Json
from flambeau.llm.serve._service import Service

AnyBody = TypeVar("AnyBody", bound=Closed)

_CLIENT_LEFT = 499


@dataclass
class Endpoint:
    """The ASGI application of one route."""

    service: Service
    bodies: Bodies
    serve: Callable[[Exchange], Coroutine[Any, Any, None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, metrics = (
            Exchange(self.service, Request(scope, receive), send),
            self.service.metrics,
        )
        try:
            exchange.data = await self.bodies.read(exchange.request)
            await _unless_client_leaves(self.serve(exchange), receive)
            metrics.duration.observe(exchange.seconds)
            status = 200
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:
            status = await exchange.fail(ApiError(503, "the server is shutting down"))
        except Exception as error:
            status = await exchange.fail(ApiError.of(error))
        metrics.requests.labels(status).inc()


async def _unless_client_leaves(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        watching.cancel()


class Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service, self.request, self._send = service, request, send
        self.data = bytearray()
        """The request's body."""
        self.names_events = False
        """Whether each event goes under its type. If not, "[DONE]" ends the stream."""
        self._has_begun, self._arrival = False, time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._arrival

    def peek(self, kind: type[AnyBody]) -> AnyBody:
        """As `body`, but it may have other fields too."""
        # Some editors start a file with a byte-order mark.
        return kind.model_validate_json(self.data.removeprefix(b"\xef\xbb\xbf"))

    def body(self, kind: type[AnyBody]) -> AnyBody:
        body = self.peek(kind)
        body.refuse_unknown_fields()
        return body

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send)

    async def send_events(self, events: Iterable[Json], is_last: bool = False) -> None:
        lines = [
            (f"event: {x['type']}\n" if self.names_events else "") + f"data: {json.dumps(x)}"
            for x in events
        ] + ["data: [DONE]"] * (is_last and not self.names_events)
        if not self._has_begun:
            self._has_begun = True
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if lines or is_last:
            data = "".join(f"{line}\n\n" for line in lines).encode()
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def fail(self, failure: ApiError) -> int:
        """Returns the HTTP status."""
        if not self._has_begun:
            await self.respond(failure.response(self.request.scope["path"]))
        elif self.names_events:
            event = {**failure.body["error"], **failure.body, "type": "error"}
            await self.send_events([event], is_last=True)
        else:
            await self.send_events([failure.body], is_last=True)
        return failure.status
