"""The bodies of completions and chats, and what each asks of the model.

The other protocols are translated into a ChatBody.
"""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from flambeau.llm._engine import TextEngine
from flambeau.llm.serve._errors import ApiError
from flambeau.llm.serve._fields import Addressed, Closed, Count, Inputs, Items, Strict, each_of

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Likeliest = Annotated[int, Field(ge=0, le=20)]


class _Schema(Closed):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _Format(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # As llama-server has it.

    def wanted_schema(self) -> dict[str, Any] | None:
        definition = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "text" and definition is None:
            return None
        if self.type == "json_schema" and self.json_schema is None and definition is None:
            raise ApiError(400, "response_format lacks its json_schema", param="response_format")
        return {"type": "object"} if definition is None else definition


class _StreamOptions(Strict):
    include_usage: bool | None = None


class Body(Addressed):
    """What both routes take."""

    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[Items[_Stop], Field(max_length=16)] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=256)] | None = None
    n: Count | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    speculate: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    def owner(self) -> list[str | None]:
        """Only requests that agree in these fields share cached prefixes."""
        return [self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def wanted_tokens(self) -> int | None:
        return self.max_tokens

    def usual_tokens(self) -> int:
        """The most in a reply if none are wanted, as for OpenAI."""
        return 16

    def options(self, engine: TextEngine) -> dict[str, Any]:
        """The request's options, as `LLM.generate` takes them."""
        alike = (
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "skip_special_tokens",
            "stop",
            "n",
            "speculate",
        )
        given = self.model_dump(
            include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True
        )
        sampling = {"temperature": 1, **engine.sampling, **given}
        if sampling.get("top_p") == 0:
            sampling["top_p"] = 1e-30
        if sampling.get("top_k") in (0, -1):  # Other servers use these for "off".
            del sampling["top_k"]
        return {
            **{name: getattr(self, name) for name in alike},
            **sampling,
            "seed": None if self.seed is None else self.seed % 2**64,
            "logit_bias": self._biases(),
            "stop_tokens": [
                *(self.stop_token_ids or ()),
                *(() if self.ignore_eos else engine.end_tokens),
            ],
            "json_schema": self._schema(),
        }

    def _biases(self) -> dict[int, float]:
        biases = {}
        for token, bias in (self.logit_bias or {}).items():
            is_id = token.isdecimal() and len(token) < 10
            if not (is_id and type(bias) in (int, float) and abs(bias) <= 100):
                message = "logit_bias maps token ids to numbers from -100 to 100"
                raise ApiError(
                    400, f"{message}, got {token!r:.40}: {bias!r:.40}", param="logit_bias"
                )
            biases[int(token)] = bias
        return biases

    def _schema(self) -> dict[str, Any] | None:
        schema = self.response_format.wanted_schema() if self.response_format else None
        if schema is not None and self.ignore_eos:
            raise ApiError(400, "ignore_eos cannot go with JSON", param="ignore_eos")
        return schema


class CompletionBody(Body):
    prompt: Inputs
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # With 0, it only scores the prompt.
    logprobs: _Likeliest | None = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        if self.prompt == []:
            raise ApiError(400, "the prompt is empty", param="prompt")
        return each_of(self.prompt)

    def options(self, engine: TextEngine) -> dict[str, Any]:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens may be 0 only with echo", param="max_tokens")
        scores = bool(self.echo) and self.logprobs is not None
        return {**super().options(engine), "logprobs": self.logprobs, "prompt_logprobs": scores}


class _TextPart(Strict):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImageUrl(Strict):
    url: str


class _ImagePart(Strict):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _Message(Strict):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = (
        None
    )
    tool_calls: Items[dict[str, Any]] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates expect the role "system", plain text, and parsed tool-call arguments."""
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs content", param="messages")
        message = self.model_dump()
        message["role"] = "system" if self.role == "developer" else self.role
        if isinstance(self.content, list):
            texts = [part.text for part in self.content if isinstance(part, _TextPart)]
            if len(texts) == len(self.content):
                message["content"] = "\n".join(texts)
        message["content"] = (
            message["content"] or message.pop("refusal", None) or message["content"]
        )
        message["tool_calls"] = message["tool_calls"] or None
        for call in message["tool_calls"] or ():
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        return message


class ChatBody(Body):
    messages: Annotated[Items[_Message], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: _Likeliest | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    documents: Items[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def has_images(self) -> bool:
        lists = (x.content for x in self.messages if isinstance(x.content, list))
        return any(isinstance(part, _ImagePart) for parts in lists for part in parts)

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def usual_tokens(self) -> int:
        return sys.maxsize

    def options(self, engine: TextEngine) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return {
            **super().options(engine),
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "chat_template_kwargs": self._variables(engine),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _variables(self, engine: TextEngine) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs or {})
        if variables.get("sanitize_control_tokens", True) is not True:
            message = "only --allow-control-tokens can turn sanitize_control_tokens off"
            raise ApiError(400, message, param="chat_template_kwargs")
        for name in ("add_generation_prompt", "continue_final_message"):
            if getattr(self, name) is not None:
                variables[name] = getattr(self, name)
        tools = None if self.tool_choice == "none" else self.tools
        if kinds := [x["type"] for x in tools or () if x.get("type", "function") != "function"]:
            raise ApiError(400, f"a tool must be a function, not {kinds[0]!r:.80}", param="tools")
        wanted = {
            "tools": tools,
            "documents": self.documents,
            "reasoning_effort": self.reasoning_effort,
        }
        for name, value in wanted.items():
            if value and not engine.text.reads_variable(name):
                raise ApiError(
                    400, f"the model's chat template has no place for {name}", param=name
                )
            if value:
                variables[name] = value
        return variables
