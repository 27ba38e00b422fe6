"""Replies, as OpenAI's objects."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flambeau.llm._engine import Prompt
from flambeau.llm._reply import Logprob, Reply, ReplyStream

if TYPE_CHECKING:
    from flambeau.llm._detokeniser import Detokeniser

Json = dict[str, Any]


class Completion:
    """The answer of /v1/completions."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, detokeniser: Detokeniser, echoes: list[str], streams_usage: bool
    ) -> None:
        """`echoes` has the text that starts each choice."""
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._detokeniser, self._echoes, self._streams_usage = detokeniser, echoes, streams_usage
        self._offsets = [0] * len(echoes)

    def whole(self, replies: list[Reply], usage: Json) -> Json:
        choices = [
            self._choice(i, reply, self._whole_text(self._echoes[i] + reply.text))
            for i, reply in enumerate(replies)
        ]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": usage}

    def first_chunks(self) -> Iterator[Json]:
        return (self.chunk(i, Reply(echo)) for i, echo in enumerate(self._echoes) if echo)

    def chunk(self, index: int, part: Reply) -> Json:
        return self._chunk_of([self._choice(index, part, self._next_text(part.text))])

    def last_chunks(self, usage: Json) -> list[Json]:
        return [{**self._chunk_of([]), "usage": usage}] if self._streams_usage else []

    def _chunk_of(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": self._CHUNK, "choices": choices, **usage}

    def _choice(self, index: int, reply: Reply, text: Json) -> Json:
        logprobs = self._logprobs(index, reply.logprobs) if reply.logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _next_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        text_of = self._detokeniser.text_of
        tokens, offsets = [text_of(entry.token) for entry in entries], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            # If two tokens have the same text, the more likely one wins.
            "top_logprobs": [
                {text_of(token): _finite(x) for token, x in [entry[:2], *reversed(entry.likeliest)]}
                for entry in entries
            ],
            "text_offset": offsets,
        }


class ChatCompletion(Completion):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> Iterator[Json]:
        start = {"delta": {"role": "assistant", "content": ""}}
        return (self._chunk_of([self._choice(i, Reply(), start)]) for i in range(len(self._echoes)))

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _next_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        def described(token: int, logprob: float) -> Json:
            data = self._detokeniser.bytes_of(token)
            text = data.decode(errors="replace")
            return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

        content = [
            {**described(token, logprob), "top_logprobs": [described(*x) for x in likeliest]}
            for token, logprob, likeliest in entries
        ]
        return {"content": content, "refusal": None}


def usage_of(prompts: list[Prompt], streams: list[ReplyStream]) -> Json:
    """A prompt counts once, however many replies it has."""
    prompt, new = sum(len(x.ids) for x in prompts), sum(x.new_tokens for x in streams)
    firsts = streams[:: len(streams) // len(prompts)]
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(x.reused_tokens for x in firsts)},
    }


def _finite(logprob: float) -> float:
    return max(logprob, -9999.0)  # JSON has no infinity.
