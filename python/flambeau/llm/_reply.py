"""A reply as it comes from the engine: its tokens become text, which may end at a stop string."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from flambeau import _runtime

if TYPE_CHECKING:
    from flambeau.llm._text import TextStream


class Logprob(NamedTuple):
    """By the model alone, before any option."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass
class Reply:
    """A whole reply, or in a stream its next part."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    """"stop" or "length", once it has ended."""


def extend(reply: Reply, part: Reply) -> None:
    reply.text += part.text
    reply.tokens += part.tokens
    reply.logprobs += part.logprobs
    reply.finish_reason = part.finish_reason


class Reader:
    """Owns one request, and cancels it when it is dropped."""

    def __init__(
        self,
        engine: _runtime.Engine,
        request: _runtime.Request,
        prompt_tokens: int,
        text: TextStream | None,
        stop: list[str],
    ) -> None:
        self._engine, self._request, self._text, self._stop = engine, request, text, stop
        self._held = ""  # It may be the start of a stop string.
        self.prompt_tokens, self.reused_tokens, self.new_tokens = prompt_tokens, 0, 0
        self.has_finished = False

    def __del__(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        if not self.has_finished:
            self._engine.cancel(self._request)

    @property
    def has_news(self) -> bool:
        return not self.has_finished and self._request.has_news

    def read(self) -> Reply:
        """What has come since the last call. It never waits."""
        tokens, finish, self.reused_tokens = self._request.take()
        part = Reply(finish_reason=finish)
        for position, token in enumerate(tokens, 1):
            part.tokens.append(token.id)
            part.logprobs.append(Logprob(token.id, token.logprob, token.likeliest))
            is_last = finish is not None and position == len(tokens)
            if self._text and self._add_text(self._text, token.id, is_last, part):
                self.cancel()
                part.finish_reason = "stop"
                break
        self.new_tokens += len(part.tokens)
        self.has_finished = part.finish_reason is not None
        return part

    def _add_text(self, stream: TextStream, token: int, is_last: bool, part: Reply) -> bool:
        """Gives whether a stop string has come."""
        self._held += stream.add(token)
        whole = self._held + stream.rest() if self._stop or is_last else self._held
        places = [place for text in self._stop if (place := whole.find(text)) >= 0]
        if places or is_last:
            part.text += whole[: min(places, default=None)]
            return bool(places)
        longest = max(map(len, self._stop), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        unsure = (i for i in starts if any(x.startswith(self._held[i:]) for x in self._stop))
        end = next(unsure, len(self._held))
        part.text += self._held[:end]
        self._held = self._held[end:]
        return False
