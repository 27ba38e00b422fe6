"""Generates the replies to one request, for any of the protocols."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, TypeVar

from flambeau.llm._engine import Prompt, TextEngine
from flambeau.llm._options import Options
from flambeau.llm._reply import Reply, ReplyStream, extend
from flambeau.llm.serve._access import bearer_token
from flambeau.llm.serve._completions import ChatCompletion, Completion
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._form import Form, Progress
from flambeau.llm.serve._replies import Replies
from flambeau.llm.serve._requests import Body, ChatBody, CompletionBody

if TYPE_CHECKING:
    from flambeau.llm._grammar import Grammar

T = TypeVar("T")
Deltas = AsyncIterator[list[tuple[int, Reply]]]

_MOST_LOGPROBS = 1 << 18  # In an answer that is not streamed, and so is held in memory.


async def completions(exchange: Exchange) -> None:
    body = exchange.body(CompletionBody)
    await Generation(exchange, body).serve(functools.partial(Completion, body))


async def chat_completions(exchange: Exchange) -> None:
    body = exchange.body(ChatBody)
    await Generation(exchange, body).serve(functools.partial(ChatCompletion, body))


class Generation:
    def __init__(self, exchange: Exchange, body: Body) -> None:
        self._exchange, self._body, self._service = exchange, body, exchange.service
        self._served = self._service.model_for(body.model, "generate")
        self._engine: TextEngine = self._served.part
        self._options = self._options_of(body)
        self._grammar: Grammar | None = None
        self._prompts: list[Prompt] = []

    async def serve(self, form_for: Callable[[Progress], Form]) -> None:
        settings, given = self._service.settings, self._body.prompts()
        replies = Replies(len(given) * (self._body.n or 1), settings.share)
        if replies.count > settings.max_replies:
            message = f"a request may ask for {settings.max_replies} replies, not {replies.count}"
            raise ApiError(400, message, param="n")
        await self._compile_grammar()
        with self._service.admit(replies), replies:
            await self._on_a_thread(functools.partial(self._prepare, given))
            form = form_for(
                Progress(self._served.name, self._engine, self._prompts, replies.streams)
            )
            answer = self._stream if self._body.stream else self._answer_whole
            await answer(form, replies)

    async def tokens(self) -> list[int]:
        """Of the first prompt. Nothing is generated."""
        with self._service.admit():
            encode = functools.partial(self._engine.encode, self._body.prompts()[0], self._options)
            return (await self._on_a_thread(encode))[0]

    async def _on_a_thread(self, encode: Callable[[], T]) -> T:
        """A long text or an image would otherwise hold up the other replies."""
        has_images = isinstance(self._body, ChatBody) and self._body.has_images
        threads = self._service.image_threads if has_images else None
        return await asyncio.get_running_loop().run_in_executor(threads, encode)

    def _options_of(self, body: Body) -> Options:
        settings = self._service.settings
        owner = json.dumps([bearer_token(self._exchange.request.headers), *body.owner()])
        options = self._engine.options(
            **body.options(self._engine),
            max_batch=settings.max_batch,
            cache_salt=hashlib.sha256(owner.encode()).hexdigest(),
        )
        options.variables["sanitize_control_tokens"] = not settings.allow_control_tokens
        options.native.caller, options.most_pixels = id(self), settings.max_image_pixels
        wanted = body.wanted_tokens()
        options.most_tokens = body.usual_tokens() if wanted is None else wanted
        if isinstance(body, ChatBody):
            options.parse_replies()
        return options

    async def _compile_grammar(self) -> None:
        if task := await asyncio.to_thread(self._engine.grammar_task, self._options):
            grammars = await asyncio.to_thread(lambda: self._engine.grammars)
            work = functools.partial(grammars.of, task)
            self._grammar = grammars.cached(task) or await self._service.schema_lanes.run(work)

    def _prepare(self, given: list[object]) -> None:
        engine, options = self._engine, self._options
        for each in given:
            self._prompts.append(engine.prompt_of(each, options, engine.longest_prompt))
            wanted = self._body.wanted_tokens()
            engine.room_after(self._prompts[-1], 1 if wanted is None else wanted)
        scored = sum(len(x.ids) for x in self._prompts) * (self._body.n or 1)
        if (
            options.native.prompt_logprobs
            and scored * (1 + (options.native.logprobs or 0)) > _MOST_LOGPROBS
        ):
            raise ApiError(400, f"the prompts may have {_MOST_LOGPROBS} logprobs", param="logprobs")

    def _start(self, position: int) -> ReplyStream:
        which, choice = divmod(position, self._body.n or 1)
        return self._engine.submit(self._prompts[which], self._options, self._grammar, choice)

    async def _deltas(self, replies: Replies) -> Deltas:
        service, is_first = self._service, True
        while replies.start_more(self._start):
            await self._served.driver.wait(lambda: replies.has_output)
            parts = replies.read()
            if parts and is_first:
                service.metrics.first_token.observe(self._exchange.seconds)
                is_first = False
            for stream in (replies.streams[position] for position, _ in parts):
                if stream.needs_check:
                    await service.schema_lanes.run(stream.check)
            yield parts

    async def _answer_whole(self, form: Form, replies: Replies) -> None:
        wholes, logprobs = [Reply() for _ in range(replies.count)], 0
        async for parts in self._deltas(replies):
            for position, part in parts:
                extend(wholes[position], part)
                logprobs += sum(1 + len(x.likeliest) for x in part.logprobs + part.prompt_logprobs)
            if logprobs > _MOST_LOGPROBS:
                message = f"an answer may hold {_MOST_LOGPROBS} logprobs; stream it for more"
                raise ApiError(400, message, param="logprobs")
        whole = await asyncio.to_thread(form.whole, wholes) if logprobs else form.whole(wholes)
        await self._exchange.respond(json_response(whole))

    async def _stream(self, form: Form, replies: Replies) -> None:
        replies.start_more(self._start)  # The engine may still refuse, which is then a plain error.
        await self._exchange.send_events(form.first_events())
        async for parts in self._deltas(replies):
            await self._exchange.send_events(x for i, part in parts for x in form.events(i, part))
        await self._exchange.send_events(form.last_events(), is_last=True)
