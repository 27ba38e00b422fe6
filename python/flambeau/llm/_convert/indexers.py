"""Sparse attention, over the keys that an indexer picks for each query.

The indexer's own code scores the keys. It keeps them in a cache, multiplies its queries with what
that cache returns, and passes the scores to a named function. So those three are replaced here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flambeau._errors import UnsupportedError
from flambeau.llm._convert.passes import files_of, running
from flambeau.llm._convert.recurrent import history


class CachedKeys:
    """Stands for all the keys of each token's own sequence, as the right operand of a matmul."""

    def __init__(self, new: Tensor) -> None:
        self._new = new

    def transpose(self, *_: int) -> CachedKeys:
        return self

    unsqueeze = float = transpose

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "matmul" or not isinstance(args[0], Tensor) or args[0].ndim != 4:
            raise UnsupportedError(f"its indexer applies {function.__name__} to its cached keys")
        (query, keys), now = args, running.get()
        layer, now.uses_span = next(now.layers), True
        return now.cache.products(now.positions, query[0], keys._new[0], now.span, layer)[None]


def _highest(scores: Tensor, budget: int, group_size: int) -> Tensor:
    """For each token, the places of its best whole groups of keys, filled up with -1.

    A group's score stands at its last key. Ties are broken as when transformers decodes that token.
    """
    now = running.get()
    counts = now.positions + 1
    scores = functional.pad(scores, (0, (budget + 2) * group_size))[:, group_size - 1 :: group_size]
    whole = (counts // group_size)[:, None]
    scores = scores.masked_fill(torch.arange(scores.shape[-1]) >= whole, -torch.inf)
    places: Tensor = now.cache.top_k(scores, (counts + group_size - 1) // group_size, budget)
    return places.masked_fill(places >= whole, -1)


def _select_tokens(scores: Tensor, _mask: Any, budget: int, **_: Any) -> Tensor:
    return _highest(scores[0], budget, 1)[None]


def _make_groups(states: Tensor, _mask: Any, group_size: int, **_: Any) -> tuple[Tensor, None]:
    """A group for every token, which is its last. `_highest` passes over those that overlap."""
    return history(states[0], group_size - 1)[None], None


def _select_groups(
    scores: Tensor, _mask: Any, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    """The tokens of the best whole groups, and then those after the last whole group."""
    counts, offsets = running.get().positions + 1, torch.arange(group_size)
    groups = _highest(scores[0], budget // group_size, group_size)
    tokens = (groups[..., None] * group_size + offsets).flatten(1)
    if include_tail:
        tail = (counts - counts % group_size)[:, None] + offsets
        tokens = torch.cat([tokens, tail.masked_fill(tail >= counts[:, None], -1)], 1)
    return tokens.clamp(min=-1)[None]


def bias_for(indices: Tensor) -> Tensor:
    """A bias by distance, [tokens, 1, distances], that hides each key that is not listed."""
    now = running.get()
    assert now.span is not None
    unused = now.span.shape[0]  # No key is this far back.
    distances = (now.positions[:, None] - indices[0]).masked_fill(indices[0] < 0, unused)
    hidden = torch.full((distances.shape[0], unused + 1), -torch.inf)
    return hidden.scatter(1, distances, 0.0)[:, None]


def check_selection(model: torch.nn.Module) -> None:
    """A real budget is longer than the check of the logits, so the model's choice is tried here."""
    tokens, budget = 22, 8
    cases: dict[str, tuple[dict[str, int], range]] = {
        "select_indexer_tokens": ({}, range(14, tokens)),
        "select_compression_indices": ({"group_size": 4}, range(12, tokens)),
    }
    for functions in files_of(model):
        for name in cases.keys() & functions.keys():
            options, expected = cases[name]
            rising = torch.arange(0.0, tokens, options.get("group_size", 1)).expand(1, tokens, -1)
            picked = functions[name](rising, torch.arange(tokens + 1)[None], budget, **options)
            if set(picked[0, -1].tolist()) - {-1} != set(expected):
                raise UnsupportedError("its indexer picks keys in a way of its own")


REPLACEMENTS: dict[str, Any] = {
    "prepare_indexer_keys": lambda keys, *_, **__: keys,
    "select_indexer_tokens": _select_tokens,
    "prepare_compression_groups": _make_groups,
    "select_compression_indices": _select_groups,
}
