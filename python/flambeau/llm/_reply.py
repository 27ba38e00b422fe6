"""A reply as it comes from the engine: its tokens become text, which may end at a stop string."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from flambeau import _runtime
from flambeau.llm._parsing.tools import ToolCall, call_entry
from flambeau.llm._schema_process import MOST_SECONDS

if TYPE_CHECKING:
    from flambeau.llm._detokeniser import TextStream
    from flambeau.llm._options import Options
    from flambeau.llm._parsing.parser import ReplyParser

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
    """"stop", "length" or "tool_calls", once it has ended."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Only `chat` and `stream_chat` take these two out of the text."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """If asked for: of each of the prompt's tokens but the first."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, for the next turn of a chat."""
        calls = [call_entry(*x) for x in self.tool_calls]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: x for k, x in others.items() if x}


def extend(reply: Reply, part: Reply) -> None:
    reply.text += part.text
    reply.tokens += part.tokens
    reply.logprobs += part.logprobs
    reply.reasoning += part.reasoning
    reply.tool_calls += part.tool_calls
    reply.prompt_logprobs += part.prompt_logprobs
    reply.finish_reason = part.finish_reason


class ReplyStream:
    """Owns one request to the engine, and cancels it when it is dropped."""

    def __init__(
        self,
        engine: _runtime.Engine,
        request: _runtime.Request,
        text: TextStream | None,
        options: Options,
        parser: ReplyParser | None,
        check: Callable[[Reply, float], None] | None,
    ) -> None:
        """`check` raises if a whole reply is not what was asked for."""
        self._engine, self._request, self._text, self._stop = engine, request, text, options.stop
        self._wants_logprobs, self._check = options.native.logprobs is not None, check
        self._parser = parser
        self._held = ""  # Text held back because it may be the start of a stop string.
        self._whole = Reply()  # The answer and the calls so far, if they are to be checked.
        self.reused_tokens = self.new_tokens = self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        """The one that has ended the reply."""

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
        if self._wants_logprobs:
            part.prompt_logprobs = list(map(_logprob_of, self._request.take_prompt_tokens()))
        for position, token in enumerate(tokens, 1):
            part.tokens.append(token.id)
            if self._wants_logprobs:
                part.logprobs.append(_logprob_of(token))
            if self._text:
                self._add_text(
                    self._text, token.id, finish if position == len(tokens) else None, part
                )
            if self.stop_string:
                self.cancel()
                part.finish_reason = "stop"
                break
        if part.tool_calls and part.finish_reason == "stop":
            part.finish_reason = "tool_calls"
        self.new_tokens += len(part.tokens)
        self.finish_reason = part.finish_reason
        if self._check:
            extend(self._whole, Reply(part.text, tool_calls=part.tool_calls))
        return part

    @property
    def needs_check(self) -> bool:
        has_result = self.finish_reason == "stop" or bool(self._whole.tool_calls)
        return self._check is not None and has_result

    def check(self, seconds: float = MOST_SECONDS) -> None:
        """Validates the reply, which may take 0.1 s. Call it before passing on the last part."""
        if self._check and self.needs_check:
            self._check(self._whole, seconds)

    def _add_text(self, stream: TextStream, token: int, ending: str | None, part: Reply) -> None:
        text = "" if ending == "stop" else stream.add(token)  # A stop token is no part of the text.
        self._held += text
        if self._parser:
            self._parser.note(text, token)
        sure = self._before_any_stop(stream, is_last=ending is not None)
        if self._parser:
            self.reasoning_tokens += self._parser.is_reasoning
            self._parser.feed(sure, part, "stop" if self.stop_string else ending)
        else:
            part.text += sure

    def _before_any_stop(self, stream: TextStream, is_last: bool) -> str:
        """Takes the held text that cannot be a part of a stop string."""
        # Searching the held-back tokens only ends a reply sooner, so a long run is searched rarely.
        count = len(stream.held)
        looks_ahead = self._stop and (count <= 16 or count.bit_count() == 1)
        whole = self._held + stream.rest() if is_last or looks_ahead else self._held
        found = [(place, text) for text in self._stop if (place := whole.find(text)) >= 0]
        if found or is_last:
            place, self.stop_string = min(found, default=(len(whole), None))
            return whole[:place]
        longest = max(map(len, self._stop), default=0)
        starts = range(max(len(self._held) - longest, 0), len(self._held))
        unsure = (i for i in starts if any(x.startswith(self._held[i:]) for x in self._stop))
        end = next(unsure, len(self._held))
        sure, self._held = self._held[:end], self._held[end:]
        return sure


def _logprob_of(token: _runtime.Token) -> Logprob:
    return Logprob(token.id, token.logprob, token.top_logprobs)
