"""Follows a reply as it streams, and sorts its text into reasoning, the answer and tool calls."""

from __future__ import annotations

import contextlib
import enum
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import regex

from flambeau.llm._parsing.syntax import Sections
from flambeau.llm._parsing.tools import ToolCall, Tools

if TYPE_CHECKING:
    from flambeau.llm._reply import Reply
    from flambeau.llm._text import Text

# It goes inside a control token that the model has only spelled out, so that no mark matches that.
# No decoded text has a lone surrogate of its own.
_BREAK = "\ud800"


class Reader(Protocol):
    """CallReader describes these."""

    opening: str
    starts_a_reply: bool

    def read(self, text: str, tools: Tools, is_whole: bool) -> tuple[list[ToolCall], str]: ...


class State(enum.Enum):
    START = enum.auto()
    """Of the reply, or of one of its sections."""
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()
    """The text is kept, and is read when the reply ends."""


Transitions = dict[State, list[tuple[Any, State]]]
"""The compiled patterns that each state looks for, and the state that follows each."""


def transitions_for(sections: Sequence[Sections], readers: Sequence[Reader]) -> Transitions:
    """The sections hold patterns."""
    start, reasoning, answer = [], [], []
    for each in sections:
        start += [(each.before_reasoning, State.REASONING), (each.before_answer, State.START)]
        start += [(each.after_reasoning, State.START)]
        reasoning += [(each.after_reasoning, State.START)]
        answer += [(each.after_answer, State.START)]
        if each.before_answer:  # One mark then ends any section.
            answer += [(each.after_reasoning, State.START)]
    start[:0] = [(x.opening, State.CALLS) for x in readers]
    answer += [(x.opening, State.CALLS) for x in readers if not x.starts_a_reply]
    # The spaces before a mark go with it. A match starts only at the first of them, to save time.
    return {
        state: [(regex.compile(rf"(?s)(?<!\s)\s*(?:{x})"), then) for x, then in pairs if x]
        for state, pairs in (
            (State.START, start),
            (State.REASONING, reasoning),
            (State.ANSWER, answer),
        )
    }


class ReplyParser:
    def __init__(
        self,
        transitions: Transitions,
        readers: Sequence[Reader],
        tools: Tools,
        text: Text,
        state: State,
        continues: bool,
    ) -> None:
        """`continues` says whether the prompt has begun the text of the section that `state` is."""
        self._transitions, self._readers, self._tools = transitions, readers, tools
        self._controls, self._control_ids, self._state = (
            text.control_tokens,
            text.control_ids,
            state,
        )
        self._pending = ""  # Text that may be the start of a mark, or that holds the calls.
        self._drops_spaces = state is State.REASONING and not continues
        self._has_answer = state is not State.REASONING and continues
        # Offsets in the reply's text: after its last token, after what was fed, and after each of
        # its control tokens.
        self._length = self._fed = 0
        self._token_ends: set[int] = set()
        self._recent = ""

    @property
    def is_reasoning(self) -> bool:
        return self._state is State.REASONING

    def note(self, text: str, token: int | None) -> None:
        """Takes each token's text, before that is fed."""
        self._length += len(text)
        if token in self._control_ids:
            self._token_ends.add(self._length)

    def feed(self, text: str, part: Reply, finish: str | None) -> None:
        """Adds to `part` all that no later text can change."""
        self._pending += self._with_breaks(text)
        while self._advance(part, finish):
            pass

    def _with_breaks(self, text: str) -> str:
        whole, old = self._recent + text, len(self._recent)
        ends = [end - old for end in self._controls.ends_in(whole) if end > old]
        broken = text
        for end in reversed(ends):
            if self._fed + end not in self._token_ends:
                broken = broken[: end - 1] + _BREAK + broken[end - 1 :]
        self._recent, self._fed = whole[-self._controls.longest :], self._fed + len(text)
        return broken

    def _advance(self, part: Reply, finish: str | None) -> bool:
        """Returns whether the state has changed."""
        if self._state is State.CALLS:
            return finish is not None and self._read_calls(part, is_whole=finish == "stop")
        found, following = self._next_mark(may_grow=finish is None)
        if self._state is State.START and found is None and self._pending:
            self._state = State.ANSWER
            return True
        self._emit(found.start() if found else len(self._pending), part)
        if found is None or found.partial:
            return False
        if following is not State.CALLS:
            self._pending = self._pending[found.end() - found.start() :]
            self._drops_spaces = following is State.REASONING or not self._has_answer
        self._state = following
        return True

    def _next_mark(self, may_grow: bool) -> tuple[Any, State]:
        """The earliest mark in the pending text. It may be only the start of one."""
        matches = []
        for pattern, following in self._transitions[self._state]:
            look = pattern.match if self._state is State.START else pattern.search
            if (found := look(self._pending, partial=may_grow)) and found[0]:
                matches.append((found, following))
        return min(
            matches, key=lambda x: (x[0].start(), not x[0].partial), default=(None, self._state)
        )

    def _emit(self, count: int, part: Reply) -> None:
        text, self._pending = self._pending[:count].replace(_BREAK, ""), self._pending[count:]
        text = text.lstrip() if self._drops_spaces else text
        self._drops_spaces &= not text
        if self._state is State.REASONING:
            part.reasoning += text
        else:
            part.text += text
            self._has_answer |= bool(text)

    def _read_calls(self, part: Reply, is_whole: bool) -> bool:
        """Text that only looks like a call is a part of the answer, so that nothing is lost."""
        for reader in self._readers:
            with contextlib.suppress(ValueError):
                calls, rest = reader.read(self._pending, self._tools, is_whole)
                part.tool_calls += map(_without_breaks, calls)
                self._pending, self._state = rest if rest.strip() else "", State.START
                self._drops_spaces = not self._has_answer
                return True
        self._emit(len(self._pending), part)
        return False


def _without_breaks(call: ToolCall) -> ToolCall:
    return ToolCall(*json.loads(json.dumps(call, ensure_ascii=False).replace(_BREAK, "")))
