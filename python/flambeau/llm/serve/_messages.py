"""Anthropic's /v1/messages, as a translation of a chat."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal

from pydantic import Field

from flambeau.llm._parsing.tools import call_entry
from flambeau.llm.serve._errors import json_response
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._fields import Addressed, Closed, Count, Items, Strict
from flambeau.llm.serve._form import Block, BlockForm, Json
from flambeau.llm.serve._generation import Generation
from flambeau.llm.serve._requests import ChatBody


class _Text(Strict):
    type: Literal["text"]
    text: str


class _Source(Strict):
    type: Literal["base64"]
    media_type: str
    data: str


class _Image(Strict):
    type: Literal["image"]
    source: _Source


class _Thinking(Strict):
    type: Literal["thinking"]
    thinking: str


class _Call(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Result(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[_Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool | None = None

    def as_chat(self) -> Json:
        """A chat has no field that marks a failure."""
        content = [{"type": "text", "text": "Error:"}] * bool(self.is_error) + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block = Annotated[_Text | _Image | _Thinking | _Call | _Result, Field(discriminator="type")]


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]

    def as_chat(self) -> list[Json]:
        """A tool's result is a block here, and a message of its own in a chat."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [x.as_chat() for x in blocks if isinstance(x, _Result)]
        calls = [call_entry(x.id, x.name, x.input) for x in blocks if isinstance(x, _Call)]
        reasoning = "\n".join(x.thinking for x in blocks if isinstance(x, _Thinking))
        own: Json = {
            "role": self.role,
            "content": _parts(self.content),
            "tool_calls": calls or None,
        }
        own["reasoning_content"] = reasoning or None
        return results if results and not own["content"] else [*results, own]


def _parts(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": x.text}
        if isinstance(x, _Text)
        else {
            "type": "image_url",
            "image_url": {"url": f"data:{x.source.media_type};base64,{x.source.data}"},
        }
        for x in content
        if isinstance(x, _Text | _Image)
    ]


class _Tool(Strict):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] = Field(serialization_alias="parameters")
    strict: bool | None = None


class _ToolChoice(Closed):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Strict):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(Closed):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _Output(Closed):
    format: _Format | None = None
    effort: str | None = None


class _Owner(Strict):
    user_id: str | None = None


class _Body(Addressed):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[_Text] | None = None
    max_tokens: Count | None = None
    stop_sequences: Items[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: Items[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _Output | None = None
    metadata: _Owner | None = None
    stream: bool | None = None

    def as_chat(self) -> ChatBody:
        system = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        choice, output = (
            self.tool_choice or _ToolChoice(type="auto"),
            self.output_config or _Output(),
        )
        wanted = output.format
        choices = {"any": "required", "tool": {"name": choice.name}}
        tools = (
            x.model_dump(exclude={"type"}, exclude_none=True, by_alias=True)
            for x in self.tools or ()
        )
        fields = {
            "messages": system + [x for each in self.messages for x in each.as_chat()],
            "continue_final_message": self.messages[-1].role == "assistant" or None,
            "stop": self.stop_sequences,
            "tools": [{"type": "function", "function": x} for x in tools],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": self.thinking
            and {"enable_thinking": self.thinking.type != "disabled"},
            "response_format": wanted and {"type": "json_schema", "schema": wanted.definition},
            "reasoning_effort": output.effort,
            "user": self.metadata and self.metadata.user_id,
        }
        alike = {"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}
        return ChatBody.model_validate(self.model_dump(include=alike) | fields)


class _Answer(BlockForm):
    def first_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self._result()}]

    def last_events(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def _result(self) -> Json:
        return {
            "id": f"msg_{self._progress.id}",
            "type": "message",
            "role": "assistant",
            "model": self._progress.model,
            "content": list(map(_content, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        stop = self._progress.streams[0].stop_string
        reasons = {
            "stop": "stop_sequence" if stop else "end_turn",
            "length": "max_tokens",
            "tool_calls": "tool_use",
        }
        return {"stop_reason": reasons.get(self._finish_reason or ""), "stop_sequence": stop}

    def _usage(self) -> Json:
        progress = self._progress
        return {
            "input_tokens": progress.prompt_tokens - progress.cached_tokens,
            "cache_read_input_tokens": progress.cached_tokens,
            "output_tokens": progress.new_tokens,
        }

    def _opened(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def _grown(self, block: Block, text: str) -> Json:
        kinds = {
            "reasoning": ("thinking",) * 2,
            "text": ("text",) * 2,
            "call": ("input_json", "partial_json"),
        }
        kind, field = kinds[block.kind]
        delta = {"type": f"{kind}_delta", field: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]


def _content(block: Block) -> Json:
    if call := block.call:
        arguments = call.arguments if block.text else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


async def messages(exchange: Exchange) -> None:
    body, exchange.names_events = exchange.body(_Body), True
    await Generation(exchange, body.as_chat()).serve(functools.partial(_Answer, body))


async def count_tokens(exchange: Exchange) -> None:
    tokens = await Generation(exchange, exchange.body(_Body).as_chat()).tokens()
    await exchange.respond(json_response({"input_tokens": len(tokens)}))
