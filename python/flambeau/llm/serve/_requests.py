"""The bodies of requests, and what each asks of the model. Other fields are ignored."""

from __future__ import annotations

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from flambeau.llm.serve._errors import ApiError

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Likeliest = Annotated[int, Field(ge=0, le=20)]
_Count = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Schema(_Strict):
    definition: dict[str, Any] = Field(alias="schema", default={})


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """What both routes take."""

    model: str | None = None
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: _Count | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def wanted_tokens(self) -> int | None:
        return self.max_tokens

    def options(self) -> dict[str, Any]:
        """Those of `LLM.generate`."""
        alike = (
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
            "stop",
            "n",
            "speculate",
        )
        return {
            **{name: getattr(self, name) for name in alike},
            "temperature": 1 if self.temperature is None else self.temperature,
            "top_p": 1e-30 if self.top_p == 0 else self.top_p,
            "top_k": None
            if self.top_k in (0, -1)
            else self.top_k,  # Other servers' ways to say none.
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop_tokens": [] if self.ignore_eos else None,
            "json_schema": self._schema(),
        }

    def _schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if self.ignore_eos:
            raise ApiError(400, "ignore_eos cannot go with JSON", param="ignore_eos")
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", param="response_format")
        return wanted.json_schema.definition


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: _Likeliest | None = None
    echo: bool | None = None
    # These are named only so that a request for them is refused.
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None

    def prompts(self) -> list[Any]:
        if self.prompt == []:
            raise ApiError(400, "the prompt is empty", param="prompt")
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    def options(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise ApiError(
                400, "there are no logprobs for a prompt, so none with echo", param="echo"
            )
        return {**super().options(), "logprobs": self.logprobs}


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates know a system's role, plain text, and a call's arguments as values."""
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs content", param="messages")
        message = self.model_dump()
        message["role"] = "system" if self.role == "developer" else self.role
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        for call in message["tool_calls"] or ():
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Likeliest | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return {
            **super().options(),
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "tools": None if self.tool_choice == "none" else self.tools or None,
            "documents": self.documents,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
