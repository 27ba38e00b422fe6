"""OpenAI's /v1/responses, as a translation of a chat. Nothing is stored between requests."""

from __future__ import annotations

import functools
import itertools
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from flambeau.llm._parsing.tools import call_entry
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._fields import Addressed, Closed, Count, Items, Strict
from flambeau.llm.serve._form import Block, BlockForm, Json, Progress
from flambeau.llm.serve._generation import Generation
from flambeau.llm.serve._requests import ChatBody


class _Text(Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(Strict):
    type: Literal["input_image"]
    image_url: str


_Content = str | Items[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(Strict):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Reasoning(Strict):
    type: Literal["reasoning"]
    content: Items[_Text] | None = None
    summary: Items[_Text] | None = None


class _Call(Strict):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(Strict):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


_Item = Annotated[
    _Message | _Reasoning | _Call | _Result,
    Field(discriminator="type"),
    BeforeValidator(lambda x: {"type": "message", **x} if isinstance(x, dict) else x),
]


class _TextOptions(Closed):
    format: dict[str, Any] | None = None


class _ReasoningOptions(Closed):
    effort: str | None = None
    summary: str | None = None  # The reasoning itself is given, whatever this says.


class _Body(Addressed):
    input: str | Items[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def as_chat(self) -> ChatBody:
        alike = {"model", "temperature", "top_p", "tool_choice", "parallel_tool_calls", "stream"}
        alike |= {"user", "safety_identifier", "prompt_cache_key"}
        wanted = dict((self.text and self.text.format) or {"type": "text"})
        return ChatBody(
            **self.model_dump(include=alike),
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=[_nested(x, "function") for x in self.tools or ()],
            response_format=_nested(wanted, "json_schema"),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
        )

    def _messages(self) -> list[Any]:
        """An assistant's reasoning, text and calls are items of their own here, but one message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": _parts(self.instructions)})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, _Result):
                content = _parts(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, _Message) and item.role in _SYSTEM and _has_only_system(messages):
                messages[0]["content"] += _parts(item.content)  # Most templates take only one.
            elif isinstance(item, _Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": []})
                _add_to(messages[-1], item)
        return messages


_SYSTEM = "system", "developer"


def _has_only_system(messages: list[Json]) -> bool:
    return len(messages) == 1 and messages[0]["role"] in _SYSTEM


def _nested(flat: Json, kind: str) -> Any:
    """A chat keeps the fields of a tool or a format under the name of its type."""
    fields = {key: x for key, x in flat.items() if key != "type" and x is not None}
    return {"type": kind, kind: fields} if flat.get("type") == kind else flat


def _parts(content: _Content) -> list[Json]:
    return [
        {"type": "image_url", "image_url": {"url": x.image_url}}
        if isinstance(x, _Image)
        else {"type": "text", "text": x if isinstance(x, str) else x.text}
        for x in ([content] if isinstance(content, str) else content)
    ]


def _add_to(message: Json, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Message):
        message["content"] += _parts(item.content)
    elif isinstance(item, _Reasoning):
        message["reasoning_content"] = "\n".join(x.text for x in item.content or item.summary or ())
    else:
        call = call_entry(item.call_id, item.name, item.arguments)
        message.setdefault("tool_calls", []).append(call)


class _Response(BlockForm):
    def __init__(self, body: _Body, progress: Progress) -> None:
        super().__init__(body, progress)
        self._numbers = itertools.count()

    def first_events(self) -> list[Json]:
        return [self._event(x, response=self._result()) for x in ("created", "in_progress")]

    def last_events(self) -> list[Json]:
        result = self._result()
        return [self._event(result["status"], response=result)]

    def _result(self) -> Json:
        body, progress = self._body, self._progress
        status = {None: "in_progress", "length": "incomplete"}.get(self._finish_reason, "completed")
        usage = {
            "input_tokens": progress.prompt_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.new_tokens,
            "output_tokens_details": {"reasoning_tokens": progress.reasoning_tokens},
            "total_tokens": progress.prompt_tokens + progress.new_tokens,
        }
        return {
            "id": f"resp_{progress.id}",
            "object": "response",
            "created_at": progress.created,
            "model": progress.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(x, is_done=True) for x in self._blocks],
            "usage": usage if self._finish_reason else None,
            **body.model_dump(
                include={"instructions", "max_output_tokens", "temperature", "top_p"}
            ),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }

    def _item(self, block: Block, is_done: bool) -> Json:
        item = {
            "id": self._place(block)["item_id"],
            "status": "completed" if is_done else "in_progress",
        }
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _opened(self, block: Block) -> list[Json]:
        return [self._item_event(block, "added"), *self._part_event(block, "added")]

    def _grown(self, block: Block, text: str) -> Json:
        return self._event(
            f"{_TEXTS[block.kind]}.delta", **self._place(block), delta=text, logprobs=[]
        )

    def _closed(self, block: Block) -> list[Json]:
        own = (
            {"arguments": block.text, "name": block.call.name}
            if block.call
            else {"text": block.text, "logprobs": []}
        )
        done = self._event(f"{_TEXTS[block.kind]}.done", **self._place(block), **own)
        return [done, *self._part_event(block, "done"), self._item_event(block, "done")]

    def _item_event(self, block: Block, stage: str) -> Json:
        item = self._item(block, is_done=stage == "done")
        return self._event(f"output_item.{stage}", output_index=block.index, item=item)

    def _part_event(self, block: Block, stage: str) -> list[Json]:
        if block.call:
            return []
        return [self._event(f"content_part.{stage}", **self._place(block), part=_part(block))]

    def _place(self, block: Block) -> Json:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        item = f"{prefix}_{self._progress.id}{block.index}"
        return {"item_id": item, "output_index": block.index, "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


_TEXTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _part(block: Block) -> Json:
    others: Json = {"annotations": []} if block.kind == "text" else {}
    return {"type": _TEXTS[block.kind], "text": block.text, **others}


async def responses(exchange: Exchange) -> None:
    body, exchange.names_events = exchange.body(_Body), True
    await Generation(exchange, body.as_chat()).serve(functools.partial(_Response, body))
