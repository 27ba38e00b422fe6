"""The operators of caches.py in plain PyTorch. They check a model, and find its cache's shapes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flambeau.llm._convert.caches import Group


def sees(query: Tensor, key: Tensor, window: int, is_chunked: bool) -> Tensor:
    if not window:
        return key <= query
    return (key <= query) & (key >= query - query % window if is_chunked else key > query - window)


class ReferenceCache:
    def __init__(self, page_dtype: str) -> None:
        self.groups: dict[int, Group] = {}
        """For each layer that has been used."""
        self.source: list[Tensor] = []
        self._page_dtype, self._lengths = page_dtype, Counter[int]()
        self._held: dict[tuple[int, int], Tensor] = {}  # By layer and sequence.

    def begin(self, _ids: Tensor, sequences: Tensor, counts: Tensor, *_: Any) -> Tensor:
        self._counts = dict(zip(sequences.tolist(), counts.tolist(), strict=True))
        self._lengths.update(self._counts)
        ends = [(self._lengths[x], count) for x, count in self._counts.items()]
        return torch.cat([torch.arange(end - count, end) for end, count in ends])

    def _runs(self, layer: int) -> Iterator[tuple[tuple[int, int], slice]]:
        """For each sequence of the step, its key in `_held` and its rows."""
        first = 0
        for sequence, count in self._counts.items():
            yield (layer, sequence), slice(first, first + count)
            first += count

    def _append(self, layer: int, new: Tensor) -> None:
        for own, rows in self._runs(layer):
            self._held[own] = torch.cat([self._held.get(own, new[:0]), new[rows]])

    def attend(self, positions: Tensor, query: Tensor, key: Any, value: Any, *rest: Any) -> Tensor:
        bias, sinks, ahead, layer, scale, window, is_chunked, softcap = rest
        if key is not None:
            kept = 0 if self.source else window  # A source shares the pages, and stays whole.
            self.groups[layer] = Group(key.shape[1], key.shape[2], kept, self._page_dtype)
            self._append(layer, torch.stack([key, value], 1))
        results = []
        for own, rows in self._runs(layer):
            held, here = self._held[own], positions[rows, None]
            scores, places = _scores(query[rows], held, scale, softcap), torch.arange(len(held))
            if bias is not None:
                table = bias[rows].transpose(0, 1) if bias.ndim == 3 else bias[:, None]
                distances = (here - places).clamp(0, bias.shape[-1] - 1)
                scores = scores + table.take_along_dim(distances[None], -1)
            is_seen = sees(here, places, window, is_chunked)
            if ahead is not None:
                is_seen |= (here < places) & (places <= here + ahead[rows, None])
            scores = scores.masked_fill(~is_seen, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(here), 1)], -1)
            results.append(_weighted(scores.softmax(-1)[..., : len(held)], held))
        return torch.cat(results)

    def products(self, _: Tensor, query: Tensor, key: Tensor, span: Tensor, layer: int) -> Tensor:
        self.groups[layer] = Group(1, key.shape[1])  # Rounded keys would change what is picked.
        self._append(layer, key)
        results = [query[rows] @ self._held[own].T for own, rows in self._runs(layer)]
        return torch.cat([functional.pad(x, (0, len(span) - x.shape[-1])) for x in results])

    @staticmethod
    def top_k(scores: Tensor, lengths: Tensor, count: int) -> Tensor:
        rows = zip(scores, lengths.clamp(min=count).tolist(), strict=True)
        return torch.stack([row[:length].topk(count).indices for row, length in rows])

    def history(self, _: Tensor, x: Tensor, layer: int, count: int) -> Tensor:
        self.groups[layer] = Group(state_elements=count * x.shape[1])
        results = []
        for own, rows in self._runs(layer):
            every = torch.cat([self._held.get(own, torch.zeros(count, x.shape[1])), x[rows]])
            self._held[own] = every[-count:]
            results.append(every.unfold(0, count + 1, 1).mT)
        return torch.cat(results)

    def recur(self, _: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        decay, beta, layer = rest
        query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
        results = []
        for own, rows in self._runs(layer):
            state = self._held.get(own, torch.zeros(*key.shape[1:], value.shape[2]))
            for token in range(rows.start, rows.stop):
                state, update = state * decay[token], value[token, :, None]
                if beta is not None:
                    update = (update - key[token, :, None] @ state) * beta[token, :, None, None]
                state = self._held[own] = state + key[token, :, :, None] * update
                results.append((query[token, :, None] @ state)[:, 0])
            self.groups[layer] = Group(state_elements=state.numel())
        return torch.stack(results)

    def attend_to_source(self, query: Tensor, _key: Tensor, _value: Tensor, *rest: Any) -> Tensor:
        layer, scale, softcap = rest
        held = self.source[layer]
        return _weighted(_scores(query, held, scale, softcap).softmax(-1), held)

    def store_source(self, keys: list[Tensor], values: list[Tensor], *_: Any) -> None:
        self.source = [torch.stack(pair, 1) for pair in zip(keys, values, strict=True)]


def _scores(query: Tensor, held: Tensor, scale: float, softcap: float) -> Tensor:
    shared = query.unflatten(1, (held.shape[2], -1))
    scores = torch.einsum("qhgd,khd->hgqk", shared, held[:, 0]).flatten(0, 1) * scale
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def _weighted(weights: Tensor, held: Tensor) -> Tensor:
    shared = weights.unflatten(0, (held.shape[2], -1))
    return torch.einsum("hgqk,khd->qhgd", shared, held[:, 1]).flatten(1, 2)
