"""The replies that one request asks for. At most `share` of them are in the engine at a time."""

from __future__ import annotations

from collections.abc import Callable

from flambeau.llm._reply import Reply, ReplyStream


class Replies:
    def __init__(self, count: int, share: int) -> None:
        self.count, self._share = count, share
        self.streams: list[ReplyStream] = []  # Those that have been started, in their order.
        self._unfinished: dict[int, ReplyStream] = {}

    @property
    def places(self) -> int:
        """Places used in the batch and the queue. A finished but unread reply uses none."""
        if not self.streams:
            return min(self.count, self._share)
        return sum(stream.is_running for stream in self._unfinished.values())

    @property
    def has_output(self) -> bool:
        return any(stream.has_output for stream in self._unfinished.values())

    def start_more(self, start: Callable[[int], ReplyStream]) -> bool:
        """Calls `start(position)` for each reply with room. Returns whether any is left to read."""
        while len(self.streams) < self.count and len(self._unfinished) < self._share:
            position = len(self.streams)
            self.streams.append(self._unfinished.setdefault(position, start(position)))
        return bool(self._unfinished)

    def read(self) -> list[tuple[int, Reply]]:
        """The new parts, as pairs of (the reply's position, part)."""
        parts = [(i, stream.read()) for i, stream in self._unfinished.items() if stream.has_output]
        for position, part in parts:
            if part.finish_reason:
                del self._unfinished[position]
        return parts

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """However the request ends, its pages are freed."""
        for stream in self._unfinished.values():
            stream.cancel()
