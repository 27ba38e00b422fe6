"""The life of one request for completions."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from flambeau.llm._options import Options
from flambeau.llm._reply import Reader, Reply, extend
from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._requests import Body, ChatBody, CompletionBody
from flambeau.llm.serve._responses import ChatCompletion, Completion, usage_of
from flambeau.llm.serve._service import Service, error_response, json_response

_CLIENT_LEFT = 499
_USUAL_COMPLETION_TOKENS = 16  # As OpenAI has it. A chat goes on to the end of the context.


class Exchange:
    """One request and its answer. However that ends, the request's pages are freed."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._send = service, request, send
        self._readers: list[Reader] = []
        self._is_streaming, self._arrival = False, time.monotonic()

    async def run(self, kind: type[Body]) -> int:
        """Gives the status."""
        service, reserved = self._service, 0
        try:
            service.authorise(self._request)
            body = kind.model_validate_json(await self._read_body())
            service.require_model(body.model)
            prompts = body.prompts()
            service.reserve(count := len(prompts) * (body.n or 1))
            reserved = count
            form = await asyncio.to_thread(self._submit, body, prompts)
            await self._unless_client_leaves(self._answer(body, form))
        except ClientDisconnect:
            return _CLIENT_LEFT
        except Exception as error:
            failure = ApiError.of(error)
            if self._is_streaming:
                await self._send_events([failure.body], is_last=True)
            else:
                await self._respond(error_response(failure))
            return failure.status
        finally:
            service.replies -= reserved
            for reader in self._readers:
                reader.cancel()
        return 200

    async def _read_body(self) -> bytearray:
        data, most = bytearray(), self._service.limits.max_body_bytes
        too_large = ApiError(413, f"the body is larger than {most} bytes", "request_too_large")
        if int(self._request.headers.get("content-length", 0)) > most:
            raise too_large
        async for piece in self._request.stream():
            data += piece
            if len(data) > most:
                raise too_large
        return data.removeprefix(b"\xef\xbb\xbf")  # Some editors start a file with this mark.

    def _submit(self, body: Body, prompts: list[Any]) -> Completion:
        """On a thread, since a long text or a large schema would hold up the other replies."""
        service, is_chat = self._service, isinstance(body, ChatBody)
        options = Options({**body.options(), "max_batch": service.limits.max_batch})
        echoes = []
        for prompt in prompts:
            ids = service.llm._encode(prompt, options.variables)
            room, wanted = service.llm._engine.room_after(len(ids)), body.wanted_tokens()
            if (wanted or 1) > room:
                message = f"a prompt of {len(ids)} leaves room for {room} tokens, not {wanted or 1}"
                raise ApiError(400, message, "context_length_exceeded")
            options.native.max_new_tokens = wanted or (
                room if is_chat else min(room, _USUAL_COMPLETION_TOKENS)
            )
            self._readers += service.llm._submit(ids, options, continues=not is_chat)
            echo = ""
            if isinstance(body, CompletionBody) and body.echo:
                echo = prompt if isinstance(prompt, str) else service.text.decode(ids)
            echoes += [echo] * (body.n or 1)
        spell = None if options.native.logprobs is None else service.text.spell
        return (ChatCompletion if is_chat else Completion)(service.name, spell, echoes)

    async def _unless_client_leaves(self, work: Any) -> None:
        async def watch() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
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

    async def _news(self) -> AsyncIterator[list[tuple[int, Reply]]]:
        metrics, is_first = self._service.metrics, True
        async for parts in self._service.driver.news(self._readers):
            if parts and is_first:
                metrics.first_token.observe(time.monotonic() - self._arrival)
                is_first = False
            yield parts
        metrics.duration.observe(time.monotonic() - self._arrival)

    async def _answer(self, body: Body, form: Completion) -> None:
        if not body.stream:
            replies = [Reply() for _ in self._readers]
            async for parts in self._news():
                for position, part in parts:
                    extend(replies[position], part)
            return await self._respond(
                json_response(form.whole(replies, usage_of(self._readers, body.n or 1)))
            )
        await self._send_events(form.first_chunks())
        async for parts in self._news():
            chunks = [
                form.chunk(i, part)
                for i, part in parts
                if part.text or part.finish_reason or form.has_logprobs
            ]
            if chunks:
                await self._send_events(chunks)
        wants_usage = body.stream_options and body.stream_options.include_usage
        usage = [form.last_chunk(usage_of(self._readers, body.n or 1))] if wants_usage else []
        await self._send_events(usage, is_last=True)

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _send_events(self, events: Iterable[Any], is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        lines = [*map(json.dumps, events), *(["[DONE]"] if is_last else [])]
        data = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
