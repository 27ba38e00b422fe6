"""Replies, as the objects of OpenAI's completions and chat completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from flambeau.llm._parsing.tools import call_entry
from flambeau.llm._reply import Logprob, Reply
from flambeau.llm.serve._form import Form, Json, Progress, arguments_of


class Completion(Form):
    """The answer of /v1/completions."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Any, progress: Progress) -> None:
        super().__init__(body, progress)
        self._head = {
            "id": f"{self._PREFIX}-{progress.id}",
            "created": progress.created,
            "model": progress.model,
        }
        self._detokeniser = progress.engine.text.detokeniser
        self._offsets, self._begun = Counter[int](), set[int]()

    def whole(self, replies: list[Reply]) -> Json:
        choices = [self._choice(i, x, is_whole=True) for i, x in enumerate(replies)]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def first_events(self) -> list[Json]:
        return []

    def events(self, index: int, part: Reply) -> Iterator[Json]:
        if part.text or part.reasoning or part.tool_calls or part.finish_reason or part.logprobs:
            yield self._chunk_of([self._choice(index, part, is_whole=False)])

    def last_events(self) -> list[Json]:
        return [{**self._chunk_of([]), "usage": self._usage()}] * self._body.includes_usage

    def _chunk_of(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._body.includes_usage else {}
        return {**self._head, "object": self._CHUNK, "choices": choices, **usage}

    def _usage(self) -> Json:
        prompt, new = self._progress.prompt_tokens, self._progress.new_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": self._progress.cached_tokens},
        }

    def _choice(self, index: int, reply: Reply, is_whole: bool) -> Json:
        text, entries = reply.text, list[Any](reply.logprobs)
        if self._body.echo and index not in self._begun:
            self._begun.add(index)
            which = index // (self._body.n or 1)
            given, ids = self._body.prompts()[which], self._progress.prompts[which].ids
            text = (given if isinstance(given, str) else self._detokeniser.decode(ids)) + text
            if self._body.logprobs is not None:  # Nothing predicts the first token.
                entries[:0] = [(ids[0], None, None), *reply.prompt_logprobs]
        logprobs = self._logprobs(index, entries) if entries else None
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": reply.finish_reason,
        }

    def _logprobs(self, index: int, entries: list[Logprob]) -> Json:
        text_of = self._detokeniser.text_of
        tokens, offsets = [text_of(entry[0]) for entry in entries], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [x and _finite(x) for _, x, _ in entries],
            # If two tokens have the same text, the more likely one wins.
            "top_logprobs": [
                None
                if likeliest is None
                else {
                    text_of(token): _finite(x)
                    for token, x in [(own, logprob), *reversed(likeliest)]
                }
                for own, logprob, likeliest in entries
            ],
            "text_offset": offsets,
        }


class ChatCompletion(Completion):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Any, progress: Progress) -> None:
        super().__init__(body, progress)
        self._calls = Counter[int]()  # How many each reply has sent.

    def first_events(self) -> list[Json]:
        start = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return [self._chunk_of([{"index": i, **start}]) for i in range(self._body.n or 1)]

    def _choice(self, index: int, reply: Reply, is_whole: bool) -> Json:
        calls = [call_entry(x.id, x.name, arguments_of(x)) for x in reply.tool_calls]
        for call in () if is_whole else calls:
            call["index"] = self._calls[index]
            self._calls[index] += 1
        # Clients know the reasoning by one name or the other.
        fields = {"content": reply.text, "tool_calls": calls, "reasoning": reply.reasoning}
        fields = {k: x for k, x in (fields | {"reasoning_content": reply.reasoning}).items() if x}
        empty = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {
            "index": index,
            **({"message": empty | fields} if is_whole else {"delta": fields}),
            "logprobs": self._logprobs(index, reply.logprobs) if reply.logprobs else None,
            "finish_reason": reply.finish_reason,
        }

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


def _finite(logprob: float) -> float:
    return max(logprob, -9999.0)  # JSON has no infinity.
