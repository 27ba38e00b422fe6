"""Handles one completion request, from reading its body to sending the response."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
import time
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from flambeau.llm._engine import Prompt
from flambeau.llm._options import ContextError, Options
from flambeau.llm._reply import Reply, ReplyStream, extend
from flambeau.llm.serve._access import bearer_token
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._replies import Replies
from flambeau.llm.serve._requests import Body, ChatBody, CompletionBody
from flambeau.llm.serve._responses import ChatCompletion, Completion, usage_of
from flambeau.llm.serve._service import Service

if TYPE_CHECKING:
    from flambeau.llm._grammar import Grammar

Deltas = AsyncIterator[list[tuple[int, Reply]]]

_CLIENT_LEFT = 499
_USUAL_COMPLETION_TOKENS = 16  # OpenAI's default. A chat goes on to the end of the context.
_MOST_LOGPROBS = 1 << 18  # In an answer that is not streamed, and so is held in memory.


class RequestHandler:
    """One request and its answer."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._engine = service, service.engine
        self._request, self._send = request, send
        self._has_begun, self._arrival = False, time.monotonic()
        self._grammar: Grammar | None = None
        self._prompts: list[Prompt] = []

    async def run(self, kind: type[Body]) -> int:
        """Returns the HTTP status."""
        try:
            await self._unless_client_leaves(self._serve(await self._read_body(kind)))
        except ClientDisconnect:
            return _CLIENT_LEFT
        except asyncio.CancelledError:
            return await self._fail(ApiError(503, "the server is shutting down"))
        except Exception as error:
            return await self._fail(ApiError.of(error))
        return 200

    async def _read_body(self, kind: type[Body]) -> Body:
        data = await self._service.bodies.read(self._request)
        # Some editors start a file with a byte-order mark.
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))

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

    async def _serve(self, body: Body) -> None:
        service, settings = self._service, self._service.settings
        service.require_model(body.model)
        body.refuse_unknown_fields()
        given = body.prompts()
        replies = Replies(len(given) * (body.n or 1), settings.share)
        if replies.count > settings.max_replies:
            message = f"a request may ask for {settings.max_replies} replies, not {replies.count}"
            raise ApiError(400, message, param="n")
        options = self._options_of(body)
        if options.json_schema is not None:
            await self._compile_schema(options.json_schema)
        with service.admit(replies):
            # On a thread, since a long text would hold up the other replies.
            form = await asyncio.to_thread(self._prepare, body, given, options)
            deltas = self._deltas(replies, functools.partial(self._start, body, options))
            answer = self._stream if body.stream else self._answer_whole
            await answer(form, replies, deltas)

    def _options_of(self, body: Body) -> Options:
        settings = self._service.settings
        owner = json.dumps([bearer_token(self._request.headers), *body.owner()])
        options = self._engine.options(
            **body.options(self._engine),
            max_batch=settings.max_batch,
            cache_salt=hashlib.sha256(owner.encode()).hexdigest(),
        )
        options.variables["sanitize_control_tokens"] = not settings.allow_control_tokens
        options.native.caller, options.most_pixels = id(self), settings.max_image_pixels
        return options

    async def _compile_schema(self, schema: dict[str, Any]) -> None:
        from flambeau.llm._grammar import schema_text

        text, lanes = schema_text(schema), self._service.schema_lanes
        grammars = await asyncio.to_thread(lambda: self._engine.grammars)
        self._grammar = grammars.cached(text) or await lanes.run(
            functools.partial(grammars.of, text)
        )

    def _prepare(self, body: Body, given: list[Any], options: Options) -> Completion:
        engine, echoes = self._engine, []
        detokeniser = engine.text.detokeniser
        for each in given:
            prompt = engine.prompt_of(each, options, most_tokens=engine.longest_prompt)
            room, wanted = engine.native.room_after(len(prompt.ids)), body.wanted_tokens() or 1
            if wanted > room:
                raise ContextError(
                    f"a prompt of {len(prompt.ids)} leaves room for {room} tokens, not {wanted}"
                )
            self._prompts.append(prompt)
            echo = ""
            if isinstance(body, CompletionBody) and body.echo:
                echo = each if isinstance(each, str) else detokeniser.decode(prompt.ids)
            echoes += [echo] * (body.n or 1)
        kind = ChatCompletion if isinstance(body, ChatBody) else Completion
        return kind(self._service.name, detokeniser, echoes, body.includes_usage)

    def _start(self, body: Body, options: Options, position: int) -> ReplyStream:
        which, choice = divmod(position, body.n or 1)
        prompt = self._prompts[which]
        room = self._engine.native.room_after(len(prompt.ids))
        usual = room if isinstance(body, ChatBody) else min(room, _USUAL_COMPLETION_TOKENS)
        options.native.max_new_tokens = body.wanted_tokens() or usual
        return self._engine.submit(prompt, options, self._grammar, choice)

    async def _deltas(self, replies: Replies, start: Any) -> Deltas:
        """The first item is empty. It comes once the engine has accepted the request."""
        service, is_first = self._service, True
        replies.start_more(start)
        yield []
        while replies.start_more(start):
            await service.driver.wait_for_output(replies)
            parts = replies.read()
            if parts and is_first:
                service.metrics.first_token.observe(time.monotonic() - self._arrival)
                is_first = False
            for stream in (replies.streams[position] for position, _ in parts):
                if stream.needs_check:
                    await service.schema_lanes.run(stream.check)
            yield parts
        service.metrics.duration.observe(time.monotonic() - self._arrival)

    async def _answer_whole(self, form: Completion, replies: Replies, deltas: Deltas) -> None:
        wholes, logprobs = [Reply() for _ in range(replies.count)], 0
        async for parts in deltas:
            for position, part in parts:
                extend(wholes[position], part)
                logprobs += sum(1 + len(each.likeliest) for each in part.logprobs)
            if logprobs > _MOST_LOGPROBS:
                message = f"an answer may hold {_MOST_LOGPROBS} logprobs; stream it for more"
                raise ApiError(400, message, param="logprobs")
        whole = functools.partial(form.whole, wholes, usage_of(self._prompts, replies.streams))
        await self._respond(json_response(await asyncio.to_thread(whole) if logprobs else whole()))

    async def _stream(self, form: Completion, replies: Replies, deltas: Deltas) -> None:
        await anext(deltas)
        await self._send_events(form.first_chunks())
        async for parts in deltas:
            shown = [(i, x) for i, x in parts if x.text or x.finish_reason or x.logprobs]
            if shown:
                await self._send_events(form.chunk(i, part) for i, part in shown)
        usage = usage_of(self._prompts, replies.streams)
        await self._send_events(form.last_chunks(usage), is_last=True)

    async def _fail(self, failure: ApiError) -> int:
        if self._has_begun:
            await self._send_events([failure.body], is_last=True)
        else:
            await self._respond(failure.response())
        return failure.status

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _send_events(self, events: Iterable[Any], is_last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        lines = [*map(json.dumps, events), *(["[DONE]"] if is_last else [])]
        data = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
