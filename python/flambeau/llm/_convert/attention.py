"""Replaces a model's attention, through transformers' `AttentionInterface`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from flambeau._errors import UnsupportedError

_NAME = "flambeau_paged"
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_attentions"}


@dataclass(frozen=True)
class Mask:
    """Stands in for an attention mask. Some models state their sliding window only here."""

    window: int
    allows: Callable[..., Tensor]


@dataclass
class Pass:
    """One forward pass through the model's layers. Its tensors are [tokens, heads, head_dim]."""

    attend: Callable[..., Tensor]
    """(query, key, value, bias, sinks, layer, scale, window, softcap)"""
    attend_to_source: Callable[..., Tensor]
    """(query, key, value, layer, scale)"""
    positions: Tensor
    lengths: Tensor
    encoder: Collection[torch.nn.Module]
    biases: Sequence[Tensor]
    """Each layer's table of relative position biases, if the model has them."""
    masks: list[Mask] = field(default_factory=list)
    given_biases: list[Tensor] = field(default_factory=list)


running: ContextVar[Pass] = ContextVar("pass")


def switch_on(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(_NAME)


def _make_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Mask:
    return Mask(local_size or 0, mask_function)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [
        name
        for name, x in others.items()
        if x is not None and x is not False and name not in _HARMLESS
    ]
    if unknown:
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    if key.shape != value.shape:
        raise UnsupportedError("its keys and values differ in width")
    now, layer = running.get(), len(running.get().masks)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    by_token = [x[0].transpose(0, 1) for x in (query, key, value)]
    is_causal = module not in now.encoder and getattr(module, "is_causal", True)
    if now.encoder and not is_causal:
        if softcap or s_aux is not None or getattr(attention_mask, "window", 0):
            raise UnsupportedError("its attention to the source has a window, a soft cap or sinks")
        if module not in now.encoder:
            return now.attend_to_source(*by_token, layer - 1, scale)[None], None
        shares_keys = query.shape[1] != key.shape[1]
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, position_bias, scale=scale, enable_gqa=shares_keys
        )
        return result.transpose(1, 2), None
    if not isinstance(attention_mask, Mask) or not is_causal:
        raise UnsupportedError("its attention is not causal, or makes a mask of its own")
    now.masks.append(attention_mask)
    if position_bias is not None:
        now.given_biases.append(position_bias)
    bias = now.biases[layer] if now.biases else None
    settings = layer, scale, attention_mask.window, softcap or 0.0
    return now.attend(*by_token, bias, s_aux, *settings)[None], None


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, _make_mask)
