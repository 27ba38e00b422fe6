"""The routes of encoders: /v1/embeddings, /v1/rerank and /classify."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from flambeau.llm._encoder import Rows, TextEncoder, Tokens
from flambeau.llm.serve._errors import ApiError, json_response
from flambeau.llm.serve._exchange import Exchange
from flambeau.llm.serve._fields import Addressed, Count, Inputs, Items, Strict, each_of
from flambeau.llm.serve._form import Json

_SMALL_BYTES = 4096  # A smaller request takes less time than handing it to a thread would.


class _Body(Addressed):
    truncate: bool | None = None
    truncate_prompt_tokens: Literal[-1] | None = None  # This is how vLLM's clients ask for that.
    user: str | None = None

    @property
    def truncates(self) -> bool:
        return bool(self.truncate or self.truncate_prompt_tokens)


class _Inputs(_Body):
    input: Inputs

    @property
    def texts(self) -> list[Any]:
        return each_of(self.input)


class _Embedding(_Inputs):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt_name: str | None = None


class _Document(Strict):
    text: str


class _Reranking(_Body):
    query: str
    documents: Items[str | _Document]
    top_n: Count | None = None
    return_documents: bool | None = None


async def _serve(
    exchange: Exchange,
    body: _Body,
    task: str,
    count: int,
    tokenise: Callable[[TextEncoder], list[Tokens]],
    describe: Callable[[TextEncoder, Rows], Json],
) -> None:
    """`count` is the number of texts."""
    service = exchange.service
    served, most = service.model_for(body.model, task), service.settings.max_texts
    if not 0 < count <= most:
        raise ApiError(400, f"a request may have from 1 to {most} texts, not {count}")

    async def run(work: Callable[[], Any]) -> Any:
        is_small = len(exchange.data) < _SMALL_BYTES and count < 8
        return work() if is_small else await asyncio.to_thread(work)

    with service.admit():
        texts = await run(lambda: tokenise(served.part))
        request = served.part.native.submit(texts)
        try:
            while not request.has_finished:
                await served.driver.wait(lambda: request.has_finished)
        finally:
            request.cancel()
        rows = request.rows()
        if not np.isfinite(rows).all():
            raise ApiError(500, "the model gave numbers that are not finite")
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(x.ids) for x in texts))
        head = {"object": "list", "model": served.name, "usage": usage}
        response = await run(lambda: json_response(head | describe(served.part, rows)))
    await exchange.respond(response)


async def embeddings(exchange: Exchange) -> None:
    body = exchange.body(_Embedding)

    def tokenise(encoder: TextEncoder) -> list[Tokens]:
        encoder.vectors(encoder.run([]), body.dimensions)  # Wrong dimensions are refused at once.
        return encoder.tokens_of(body.texts, encoder.prompt_named(body.prompt_name), body.truncates)

    def describe(encoder: TextEncoder, rows: Rows) -> Json:
        is_packed = body.encoding_format == "base64"
        vectors = (
            base64.b64encode(x.tobytes()).decode() if is_packed else x.tolist()
            for x in encoder.vectors(rows, body.dimensions)
        )
        return {
            "data": [
                {"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)
            ]
        }

    await _serve(exchange, body, "embed", len(body.texts), tokenise, describe)


async def rerank(exchange: Exchange) -> None:
    body = exchange.body(_Reranking)
    documents = [x if isinstance(x, str) else x.text for x in body.documents]

    def tokenise(encoder: TextEncoder) -> list[Tokens]:
        if len(encoder.labels) != 1:
            raise ApiError(400, f"a reranker has one label, and this model {len(encoder.labels)}")
        return encoder.tokens_of_pairs(body.query, documents, body.truncates)

    def describe(encoder: TextEncoder, rows: Rows) -> Json:
        ranked = sorted(enumerate(encoder.scores(rows).tolist()), key=lambda x: -x[1])
        results: list[Json] = [{"index": i, "relevance_score": x} for i, x in ranked[: body.top_n]]
        for result in () if body.return_documents is False else results:
            result["document"] = {"text": documents[result["index"]]}
        return {"results": results}

    await _serve(exchange, body, "score", len(documents), tokenise, describe)


async def classify(exchange: Exchange) -> None:
    body = exchange.body(_Inputs)

    def tokenise(encoder: TextEncoder) -> list[Tokens]:
        return encoder.tokens_of(body.texts, "", body.truncates)

    def describe(encoder: TextEncoder, rows: Rows) -> Json:
        data = [
            {
                "index": i,
                "label": encoder.labels[x.argmax()],
                "probs": x.tolist(),
                "num_classes": len(x),
            }
            for i, x in enumerate(encoder.probabilities(rows))
        ]
        return {"data": data}

    await _serve(exchange, body, "classify", len(body.texts), tokenise, describe)
