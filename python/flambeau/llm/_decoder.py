"""Continuous batching: requests join and leave a batch that takes one step at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from flambeau._model import Model
from flambeau._objects import PagedCache

Logits = NDArray[np.float32]

_LARGEST_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class DecoderSpec:
    """What a compiled decoder needs of its cache and its tokens."""

    layers: int
    heads: int
    width: int
    window: int | None
    dtype: str
    longest: int | None
    """The most positions, where they are learned."""
    vocabulary: int

    def new_cache(self, pages: int) -> PagedCache:
        return PagedCache(
            self.layers, self.heads, self.width, pages, window=self.window, dtype=self.dtype
        )

    def page_bytes(self) -> int:
        elements = 2 * self.layers * self.heads * self.width * PagedCache.PAGE_TOKENS
        return elements * np.dtype(self.dtype).itemsize


@dataclass(eq=False)
class Request:
    number: int
    unread: list[int]
    """The tokens that the model has yet to see."""
    wanted: int
    pick: Callable[[Logits], int]
    pages: int = 0
    """The most that it can come to hold."""
    sequence: int = field(init=False)


def step(
    model: Model, cache: PagedCache, tokens: Mapping[int, Sequence[int]], every: bool
) -> Logits:
    """The logits after each sequence's last new token, or after every one."""
    ids = np.array([token for part in tokens.values() for token in part], np.int64)
    counts = np.array([len(part) for part in tokens.values()], np.int64)
    keep = np.arange(len(ids)) if every else counts.cumsum() - 1
    logits: Logits = model(ids, np.array(list(tokens), np.int64), counts, keep, cache)
    return logits


class Batcher:
    def __init__(
        self, model: Model, spec: DecoderSpec, requests: list[Request], most: int, chunk: int
    ) -> None:
        """At most `most` requests run together, and a step takes at most `chunk` prompt tokens."""
        self._model, self._most, self._chunk = model, most, chunk
        for request in requests:
            tokens = len(request.unread) + request.wanted
            if spec.window:
                tokens = min(tokens, spec.window + chunk + PagedCache.PAGE_TOKENS)
            request.pages = -(-tokens // PagedCache.PAGE_TOKENS)
        needed = sum(sorted(request.pages for request in requests)[-most:])
        self._pages = max(min(needed, _LARGEST_CACHE_BYTES // spec.page_bytes()), 1)
        self._cache = spec.new_cache(self._pages)
        self._waiting = deque(request for request in requests if request.wanted > 0)
        self._running: list[Request] = []

    def tokens(self, stops: Collection[int]) -> Iterator[tuple[int, int]]:
        """Each new token as it is made, after its request's number."""
        while self._waiting or self._running:
            self._admit()
            for request, logits in self._step():
                token = request.pick(logits)
                request.unread, request.wanted = [token], request.wanted - 1
                if token in stops or request.wanted == 0:
                    self._running.remove(request)
                    self._cache.remove(request.sequence)
                yield request.number, token

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most:
            promised = sum(request.pages for request in self._running)
            if self._running and promised + self._waiting[0].pages > self._pages:
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].sequence = self._cache.add()

    def _step(self) -> list[tuple[Request, Logits]]:
        """Gives the requests that are ready for a new token. Long prompts hold up no other."""
        room, batch = self._chunk, {}
        for request in self._running:
            count = 1 if len(request.unread) == 1 else min(len(request.unread), room)
            room -= count if len(request.unread) > 1 else 0
            if count:
                batch[request.sequence], request.unread = (
                    request.unread[:count],
                    request.unread[count:],
                )
        rows = dict(zip(batch, step(self._model, self._cache, batch, False), strict=True))
        return [
            (request, rows[request.sequence]) for request in self._running if not request.unread
        ]
