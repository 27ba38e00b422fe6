"""Finds attention in a model that computes it itself, and not through `AttentionInterface`.

It is a product of queries and keys, a softmax, and a product with values. The second product is
replaced, and the rest becomes dead code. What the model does to the scores in between is measured.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flambeau._errors import UnsupportedError
from flambeau.llm._convert.passes import running

_PRODUCTS = {
    "matmul": ("input", "other"),
    "bmm": ("input", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_PROBE = 1024.0  # So large that a bias hardly rounds it.


class _Scores(NamedTuple):
    """What one layer does to its products."""

    scale: float
    window: int
    slopes: Tensor | None
    """For each head, how its bias changes with the distance (ALiBi)."""


class _Finder(torch.overrides.TorchFunctionMode):
    """Calls `attend` with each attention's queries, transposed keys and values, and returns its
    result. Without `attend`, it makes every product of queries and keys equal to `product`."""

    def __init__(self, attend: Callable[..., Tensor] | None, product: float = 0) -> None:
        super().__init__()
        self._attend, self._product = attend, product
        self._factors: list[Tensor] = []
        self._has_weights = False
        self.scores: list[Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = getattr(function, "__name__", ""), list(args), dict(kwargs or {})
        if name == "softmax" and self._factors:
            self._has_weights = True
            self.scores.append(args[0].flatten(0, -3)[:, [0, -1]])
        elif name in _PRODUCTS:
            places = [
                (kwargs, x) if x in kwargs else (args, i - 2) for i, x in enumerate(_PRODUCTS[name])
            ]
            left, right = (holder[key] for holder, key in places)
            if self._has_weights:
                factors, self._factors, self._has_weights = self._factors, [], False
                if self._attend:
                    return self._attend(*factors, right).reshape(*left.shape[:-1], -1)
            else:
                self._factors = [left, right]
                if not self._attend:
                    fills = self._product, 1 / left.shape[-1]
                    for (holder, key), fill in zip(places, fills, strict=True):
                        holder[key] = torch.full_like(holder[key], fill)
        return function(*args, **kwargs)


def switch_on(model: Any) -> None:
    """Puts a decoder's attention on the cache."""
    length = (getattr(model.config, "window_size", None) or 0) + 8
    replace(model, length, lambda bias, scale: functools.partial(_attend, _measured(bias, scale)))


def replace(
    model: Any, length: int, layer_for: Callable[[Tensor, float], Callable[..., Tensor]]
) -> None:
    """`layer_for` gets a layer's bias for the first and the last of `length` tokens, of [heads, 2,
    keys], and its scale. It returns what attends there, as _Finder describes."""
    ids = torch.full((1, length), model.config.get_text_config().vocab_size - 1)
    with _Finder(None, 0) as biases:
        model(input_ids=ids, use_cache=False)
    with _Finder(None, _PROBE) as probed:
        model(input_ids=ids, use_cache=False)
    pairs, forward = zip(biases.scores, probed.scores, strict=True), model.forward
    layers = [layer_for(bias, float((x - bias)[0, -1, -1]) / _PROBE) for bias, x in pairs]

    @functools.wraps(forward)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        following = iter(layers)
        with _Finder(lambda *operands: next(following)(*operands)):
            return forward(*args, **kwargs)

    if layers:
        model.forward = replaced


def _measured(biases: Tensor, scale: float) -> _Scores:
    bias = biases[:, -1]
    seen = int((bias[0] > -_PROBE).sum())
    by_distance = bias[:, -seen:].flip(-1) - bias[:, -1:]
    slopes = by_distance[:, -1:] / max(seen - 1, 1)
    if not torch.allclose(by_distance, slopes * torch.arange(seen), atol=1e-4):
        raise UnsupportedError("it adds a bias of its own to its attention's scores")
    return _Scores(scale, seen % bias.shape[-1], slopes if slopes.any() else None)


def _attend(scores: _Scores, query: Tensor, key: Tensor, value: Tensor) -> Any:
    now, bias = running.get(), None
    if scores.slopes is not None:
        assert now.span is not None
        bias, now.uses_span = scores.slopes * torch.arange(now.span.shape[0]), True
    operands = [x.flatten(0, -3).transpose(0, 1) for x in (query, key.mT, value)]
    settings = next(now.layers), scores.scale, scores.window, False, 0.0
    result = now.cache.attend(now.positions, *operands, bias, None, None, *settings)
    return result.transpose(0, 1).contiguous()
