"""A reply as it comes from the engine: its tokens become text, which may end at a stop string."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from flambeau import _runtime
from flambeau.llm._schema_process import MOST_SECONDS

if TYPE_CHECKING:
    from flambeau.llm._detokeniser import TextStream
    from flambeau.llm._options import Options

_MOST_TOKENS_IN_A_PART = 64  # A reader that has fallen behind catches up in small steps.


class Logprob(NamedTuple):
    """Log-probabilities from the model's raw logits, before any sampling option is applied."""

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


class ReplyStream:
    """Owns one request to the engine, and cancels it when it is dropped."""

    def __init__(
        self,
        engine: _runtime.Engine,
        request: _runtime.Request,
        text: TextStream | None,
        options: Options,
        check: Callable[[str, float], None] | None,
    ) -> None:
        """`check` raises if the whole text of a reply is not what was asked for."""
        self._engine, self._request, self._text, self._stop = engine, request, text, options.stop
        self._wants_logprobs, self._check = options.native.logprobs is not None, check
        self._held = ""  # Text held back because it may be the start of a stop string.
        self._pieces: list[str] = []  # The text so far, if it is to be checked.
        self.reused_tokens, self.new_tokens = 0, 0
        self.finish_reason: str | None = None

    def __del__(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        if self.is_running:
            self._engine.cancel(self._request)

    @property
    def is_running(self) -> bool:
        """Whether the engine still works on it. It may have finished, with tokens still to read."""
        return not self._request.has_finished

    @property
    def has_output(self) -> bool:
        return self.finish_reason is None and self._request.has_output

    def read(self) -> Reply:
        """Returns the next part of the output so far. It never waits."""
        tokens, finish, self.reused_tokens = self._request.take(_MOST_TOKENS_IN_A_PART)
        part = Reply(finish_reason=finish)
        for position, token in enumerate(tokens, 1):
            part.tokens.append(token.id)
            if self._wants_logprobs:
                part.logprobs.append(Logprob(token.id, token.logprob, token.top_logprobs))
            ending = finish if position == len(tokens) else None
            if self._text and self._add_text(self._text, token.id, ending, part):
                self.cancel()
                part.finish_reason = "stop"
                break
        self.new_tokens += len(part.tokens)
        self.finish_reason = part.finish_reason
        if self._check:
            self._pieces.append(part.text)
        return part

    @property
    def needs_check(self) -> bool:
        return self._check is not None and self.finish_reason == "stop"

    def check(self, seconds: float = MOST_SECONDS) -> None:
        """Validates the reply, which may take 0.1 s. Call it before passing on the last part."""
        if self._check and self.needs_check:
            self._check("".join(self._pieces), seconds)

    def _add_text(self, stream: TextStream, token: int, ending: str | None, part: Reply) -> bool:
        """Returns whether a stop string was found."""
        if ending != "stop":  # The token that stops a reply is no part of its text.
            self._held += stream.add(token)
        # Searching the held-back tokens only ends a reply sooner, so a long run is searched rarely.
        count = len(stream.held)
        looks_ahead = self._stop and (count <= 16 or count.bit_count() == 1)
        whole = self._held + stream.rest() if ending or looks_ahead else self._held
        places = [place for text in self._stop if (place := whole.find(text)) >= 0]
        if places or ending:
            part.text += whole[: min(places, default=None)]
            return bool(places)
        longest = max(map(len, self._stop), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        unsure = (i for i in starts if any(x.startswith(self._held[i:]) for x in self._stop))
        end = next(unsure, len(self._held))
        part.text += self._held[:end]
        self._held = self._held[end:]
        return False
