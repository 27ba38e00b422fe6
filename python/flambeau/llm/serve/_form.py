"""What a protocol does with replies: it turns them into one object, or into a stream of events."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from flambeau.llm._engine import Prompt, TextEngine
from flambeau.llm._parsing.tools import ToolCall
from flambeau.llm._reply import Reply, ReplyStream

Json = dict[str, Any]


@dataclass
class Progress:
    """Of one request."""

    model: str
    engine: TextEngine
    prompts: list[Prompt]
    streams: list[ReplyStream]
    """Those that have been started, for each prompt in turn."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many replies it has."""
        return sum(len(x.ids) for x in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(
            x.reused_tokens for x in self.streams[:: max(len(self.streams) // len(self.prompts), 1)]
        )

    @property
    def new_tokens(self) -> int:
        return sum(x.new_tokens for x in self.streams)

    @property
    def reasoning_tokens(self) -> int:
        return sum(x.reasoning_tokens for x in self.streams)


class Form:
    def __init__(self, body: Any, progress: Progress) -> None:
        self._body, self._progress = body, progress

    def whole(self, replies: list[Reply]) -> Json:
        raise NotImplementedError

    def first_events(self) -> list[Json]:
        raise NotImplementedError

    def events(self, index: int, part: Reply) -> Iterator[Json]:
        """For the next part of one of the replies."""
        raise NotImplementedError

    def last_events(self) -> list[Json]:
        raise NotImplementedError


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None
    text: str = ""
    """A call's is its arguments, in JSON."""


class BlockForm(Form):
    """For a protocol whose one reply is a list of blocks, each of which opens, grows and closes."""

    def __init__(self, body: Any, progress: Progress) -> None:
        super().__init__(body, progress)
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None

    def whole(self, replies: list[Reply]) -> Json:
        list(self.events(0, replies[0]))
        return self._result()

    def events(self, index: int, part: Reply) -> Iterator[Json]:
        pieces: list[Any] = [("reasoning", None, part.reasoning), ("text", None, part.text)]
        pieces += [("call", x, arguments_of(x)) for x in part.tool_calls]
        for kind, call, text in filter(lambda x: x[2], pieces):
            if call or not self._blocks or self._blocks[-1].kind != kind:
                yield from self._close_the_last()
                self._blocks.append(Block(len(self._blocks), kind, call))
                yield from self._opened(self._blocks[-1])
            self._blocks[-1].text += text
            yield self._grown(self._blocks[-1], text)
        self._finish_reason = part.finish_reason
        if part.finish_reason:
            yield from self._close_the_last()

    def _close_the_last(self) -> list[Json]:
        return self._closed(self._blocks[-1]) if self._blocks else []

    def _result(self) -> Json:
        """The whole answer, as far as it has come."""
        raise NotImplementedError

    def _opened(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _closed(self, block: Block) -> list[Json]:
        raise NotImplementedError


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
