"""Replaces an encoder's attention by one that stays within each text of a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from flambeau import nn
from flambeau._errors import UnsupportedError
from flambeau.llm._convert import own_attention
from flambeau.llm._convert.attention import Mask, make_mask
from flambeau.llm._convert.passes import running
from flambeau.nn._trace import builder_for

_NAME = "flambeau_ragged"
_LONGEST_PROBE, _FARTHEST = 1024, 2**17


@torch.library.custom_op("flambeau::ragged_attention", mutates_args=())
def _ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
) -> Tensor:
    """As src/graph/ops/ragged_attention.h describes it. This form checks a model in PyTorch."""
    places = torch.arange(len(query))
    distances = places - places[:, None]
    is_seen = (spans[:, :1] <= places) & (places < spans[:, 1:]) & ((distances <= 0) | (not causal))
    added = (
        0.0
        if bias is None
        else bias[:, (distances + bias.shape[1] // 2).clamp(0, bias.shape[1] - 1)]
    )
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    mask = torch.where(is_seen, added, -torch.inf)
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=True
    )
    return result.transpose(0, 1).contiguous()


_ragged_attention.register_fake(lambda q, _, v, *__: q.new_empty(*q.shape[:2], v.shape[2]))


def _lowered(*arguments: Any) -> nn.Tensor:
    *tensors, scale, causal = arguments
    operands = [x._native for x in tensors if x is not None]
    return nn.Tensor(builder_for("attention").ragged_attention(operands, scale, causal))


OPERATORS = {"flambeau::ragged_attention": _lowered}


class _Layer(NamedTuple):
    bias: Tensor | None
    scale: float
    is_causal: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each of the three is [1, heads, tokens, width]. The result is [tokens, heads, width]."""
        operands = [x.flatten(0, -3).transpose(0, 1) for x in (query, key, value)]
        result: Tensor = _ragged_attention(*operands, running.get().spans, *self)
        return result


def switch_on(model: Any, most_tokens: int) -> None:
    """The model must then run in PyTorch, on one text, before it is exported."""
    if model._can_set_attn_implementation():
        model.set_attn_implementation(_NAME)
    elif most_tokens <= _LONGEST_PROBE:
        own_attention.replace(model, most_tokens, _measured)
    else:
        raise UnsupportedError("it computes attention itself, over texts too long to measure that")


def _measured(bias: Tensor, scale: float) -> Callable[..., Tensor]:
    """From the biases of a longest text's first and last tokens, of [heads, 2, keys]."""
    table = torch.cat([bias[:, 1, :-1], bias[:, 0]], -1)
    layer = _Layer(table if table.any() else None, scale, False)
    return lambda query, key, value: layer(query, key.mT, value).transpose(0, 1).contiguous()


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if any(others.get(name) is not None for name in ("position_bias", "softcap", "s_aux")):
        raise UnsupportedError("its attention changes its scores in a way of its own")
    if "_ragged" not in vars(module):  # An export could not look at the mask.
        bias, is_causal = _pattern_of(attention_mask, query.shape[1])
        module._ragged = _Layer(
            bias, query.shape[-1] ** -0.5 if scaling is None else scaling, is_causal
        )
    return module._ragged(query, key, value)[None], None


def _pattern_of(mask: Any, heads: int) -> tuple[Tensor | None, bool]:
    """A bias that hides what the mask does at each distance, and whether the mask is causal."""
    if mask is None:
        return None, False
    if not isinstance(mask, Mask) or mask.allows is None or mask.is_chunked:
        raise UnsupportedError("its attention has a mask of its own")
    zero, distances = torch.tensor(0), torch.arange(-_FARTHEST, _FARTHEST + 1)
    is_seen = mask.allows(zero, zero, zero + _FARTHEST, distances + _FARTHEST).expand_as(distances)
    is_causal = not is_seen[distances > 0].any()
    is_hidden = ~is_seen & (distances < 0 if is_causal else True)
    if not is_hidden.any():
        return None, is_causal
    is_near = distances.abs() <= distances[is_seen].abs().max() + 1
    return torch.where(is_hidden[is_near], -torch.inf, 0.0).repeat(heads, 1), is_causal


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, make_mask)
