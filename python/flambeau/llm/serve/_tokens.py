"""/tokenize and /detokenize, which take the fields of both vLLM and llama-server."""

from __future__ import annotations

import asyncio
from typing import Any

from pydantic import AliasChoices, Field

from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._fields import Addressed, Items
from flambeau.llm.serve._generation import Generation
from flambeau.llm.serve._requests import ChatBody


class _Text(Addressed):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class _Either(Addressed):
    messages: Any = None


class _Tokens(Addressed):
    tokens: Items[int]


async def tokenize(exchange: Exchange) -> None:
    if exchange.peek(_Either).messages is not None:
        tokens = await Generation(exchange, exchange.body(ChatBody)).tokens()
    else:
        body = exchange.body(_Text)
        text = exchange.service.model_for(body.model, None).part.text
        with exchange.service.admit():
            tokens = await asyncio.to_thread(
                text.encode, body.prompt, None, body.add_special_tokens
            )
    await exchange.respond(json_response({"count": len(tokens), "tokens": tokens}))


async def detokenize(exchange: Exchange) -> None:
    body = exchange.body(_Tokens)
    detokeniser = exchange.service.model_for(body.model, None).part.text.detokeniser

    def decode() -> str:
        for token in set(body.tokens):
            if not 0 <= token < 2**32 or detokeniser.name_of(token) is None:
                raise ApiError(400, f"the model has no token {token}", param="tokens")
        return str(detokeniser.decode(body.tokens))

    with exchange.service.admit():
        text = await asyncio.to_thread(decode)
    await exchange.respond(json_response({"prompt": text, "content": text}))
