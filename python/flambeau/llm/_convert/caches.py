"""The KV cache as a model's methods see it: custom operators while they are exported, and plain
PyTorch while they are checked."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flambeau import nn
from flambeau._objects import traced

_library = torch.library.Library("flambeau", "FRAGMENT")


def _declare(schema: str, like: int) -> None:
    """Declares an operator that only Flambeau runs. Its result is shaped like argument `like`."""
    name = _library.define(schema)
    torch.library.register_fake(
        f"flambeau::{name}", lambda *args: args[like].new_empty(args[like].shape), lib=_library
    )


# `attend` takes the positions so that it depends on `begin`, even if nothing else uses them.
_declare(
    "begin(Tensor ids, Tensor sequences, Tensor counts, Tensor? sources, Tensor cache) -> Tensor", 0
)
_declare(
    "attend(Tensor positions, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, "
    "int layer, float scale, int window, float softcap) -> Tensor",
    1,
)
_declare("attend_to_source(Tensor query, int layer, float scale) -> Tensor", 0)
_declare(
    "store_source(Tensor[] keys, Tensor[] values, Tensor sequences, Tensor cache) -> Tensor", 2
)


class Lowering:
    """Lowers those operators to `flambeau.nn`, for one method."""

    def __init__(self, page_dtype: str, groups: Iterable[list[int]]) -> None:
        self._dtype = page_dtype
        self._groups = {layer: i for i, layers in enumerate(groups) for layer in layers}

    def operators(self) -> dict[str, Any]:
        functions = self.begin, self.attend, self.attend_to_source, self.store_source
        return {f"flambeau::{function.__name__}": function for function in functions}

    def begin(self, ids: Any, sequences: Any, counts: Any, sources: Any, cache: Any) -> nn.Tensor:
        pages = traced(nn.PagedCache, cache._native)
        self._step = nn.CacheStep(
            pages,
            sequences,
            counts,
            ids.shape[0],
            self._dtype,
            sources=sources,
            groups=self._groups,
        )
        return self._step.positions

    def attend(self, _positions: Any, *operands: Any) -> nn.Tensor:
        query, key, value, bias, sinks, layer, scale, window, softcap = operands
        return self._step.attention(
            layer,
            query,
            key,
            value,
            scale=scale,
            window=window,
            softcap=softcap,
            bias=bias,
            sinks=sinks,
        )

    def attend_to_source(self, query: Any, layer: int, scale: float) -> nn.Tensor:
        return self._step.cross_attention(layer, query, scale=scale)

    def store_source(self, keys: Any, values: Any, sequences: Any, cache: Any) -> Any:
        counts = sequences * 0 + keys[0].shape[0]
        self.begin(keys[0], sequences, counts, None, cache)
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            self._step.append(layer, *pair)
        return counts


def sees(query: Tensor, key: Tensor, window: int) -> Tensor:
    return (key <= query) & (key > query - window) if window else key <= query


class DenseCache:
    """A reference implementation of the operators in PyTorch, for one sequence."""

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}
        self.source: list[Tensor] = []
        self._length = 0

    def begin(self, ids: Tensor, *_: Any) -> Tensor:
        self._length += len(ids)
        return torch.arange(self._length - len(ids), self._length)

    def attend(
        self, positions: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
    ) -> Tensor:
        bias, sinks, layer, scale, window, softcap = rest
        new = torch.stack([key, value], 1)
        held = self.layers[layer] = torch.cat([self.layers.get(layer, new[:0]), new])
        scores, places = _scores(query, held, scale), torch.arange(len(held))
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if bias is not None:
            scores = scores + bias[:, (positions[:, None] - places).clamp(0, bias.shape[1] - 1)]
        scores = scores.masked_fill(~sees(positions[:, None], places, window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
        return _weighted(scores.softmax(-1)[..., : len(held)], held)

    def attend_to_source(self, query: Tensor, layer: int, scale: float) -> Tensor:
        return _weighted(_scores(query, self.source[layer], scale).softmax(-1), self.source[layer])

    def store_source(self, keys: list[Tensor], values: list[Tensor], *_: Any) -> None:
        self.source = [torch.stack(pair, 1) for pair in zip(keys, values, strict=True)]


def _scores(query: Tensor, held: Tensor, scale: float) -> Tensor:
    keys = held[:, 0].repeat_interleave(query.shape[1] // held.shape[2], 1)
    return torch.einsum("qhd,khd->hqk", query, keys) * scale


def _weighted(weights: Tensor, held: Tensor) -> Tensor:
    values = held[:, 1].repeat_interleave(len(weights) // held.shape[2], 1)
    return torch.einsum("hqk,khd->qhd", weights, values)
