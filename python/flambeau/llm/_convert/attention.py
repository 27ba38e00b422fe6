"""Replaces a model's attention, through transformers' `AttentionInterface`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from flambeau._errors import UnsupportedError
from flambeau.llm._convert import indexers
from flambeau.llm._convert.passes import replace_functions, running

_NAME = "flambeau_paged"
_HARMLESS = {"position_ids", "use_cache", "cache_position", "output_attentions", "logits_to_keep"}
_OWN_ATTENTION = "it computes attention itself, and not through transformers' AttentionInterface"


@dataclass(frozen=True)
class Mask:
    """Stands in for an attention mask. Some models state their sliding window only here."""

    window: int = 0
    is_chunked: bool = False
    allows: Callable[..., Tensor] | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_OWN_ATTENTION)

    def __getitem__(self, index: object) -> NoReturn:
        raise UnsupportedError(_OWN_ATTENTION)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(_OWN_ATTENTION)


def switch_on(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(_NAME)
        if _is_latent(module):
            module.expand_kv = _keep_latent
    replace_functions(model, _MASKS)


def make_mask(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Mask:
    is_chunked = bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)
    return Mask(local_size or 0, is_chunked, mask_function)


def _is_latent(module: Any) -> bool:
    """Whether one matrix makes each head's keys and values from a latent vector (MLA)."""
    up = getattr(module, "kv_b_proj", None)
    return hasattr(module, "expand_kv") and type(up) is torch.nn.Linear and up.bias is None


def _keep_latent(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary], -1), latent


def _over_latent(module: Any, query: Tensor, attend: Callable[[Tensor], Tensor]) -> Any:
    """Applies the matrix to the queries and the results, so that all heads share the latent."""
    width = module.qk_nope_head_dim
    by_head = module.kv_b_proj.weight.unflatten(0, (query.shape[1], -1))
    absorbed = query[:, :, :width].transpose(0, 1) @ by_head[:, :width]
    latents = attend(torch.cat([absorbed.transpose(0, 1), query[:, :, width:]], -1))
    return (latents.transpose(0, 1) @ by_head[:, width:].mT).transpose(0, 1)


def _in_encoder(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, scale: float, softcap: float
) -> Tensor:
    if getattr(mask, "window", 0):
        places, zero = torch.arange(key.shape[2]), torch.tensor(0)
        is_seen = mask.allows(zero, zero, places[:, None], places[None])
        bias = torch.where(is_seen, 0.0 if bias is None else bias, -torch.inf)
    group = query.shape[1] // key.shape[1]
    if not softcap:
        return functional.scaled_dot_product_attention(
            query, key, value, bias, scale=scale, enable_gqa=group > 1
        )
    scores = torch.tanh(query @ key.repeat_interleave(group, 1).mT * (scale / softcap)) * softcap
    return (scores if bias is None else scores + bias).softmax(-1) @ value.repeat_interleave(
        group, 1
    )


def _by_token(x: Tensor, width: int = 0) -> Tensor:
    """[tokens, heads, head_dim], with zeros up to `width`."""
    x = x[0].transpose(0, 1)
    return functional.pad(x, (0, width - x.shape[-1])) if width > x.shape[-1] else x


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
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [
        name
        for name, x in others.items()
        if x is not None and x is not False and name not in _HARMLESS
    ]
    if unknown:
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    now, mask, softcap = running.get(), attention_mask, softcap or 0.0
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    is_causal = module not in now.encoder and getattr(module, "is_causal", True)
    if now.encoder and not is_causal:
        if s_aux is not None:
            raise UnsupportedError("its attention to the source has sinks")
        if module in now.encoder:
            result = _in_encoder(query, key, value, mask, position_bias, scale, softcap)
            return result.transpose(1, 2), None
        source = _by_token(key), _by_token(value)
        layer = now.stored[-1][-1]
        return now.cache.attend_to_source(_by_token(query), *source, layer, scale, softcap)[
            None
        ], None
    if not isinstance(mask, Mask) or not is_causal:
        raise UnsupportedError("its attention is not causal, or makes a mask of its own")
    if position_bias is not None:
        now.given_biases.append(position_bias)

    # The cache has one width for keys and values. Layers that get the same ones share them.
    width = max(key.shape[-1], value.shape[-1])
    earlier = [x[-1] for x in now.stored if x[0] is key and x[1] is value and x[2] is mask]
    layer = earlier[0] if earlier else next(now.layers)
    new = (None, None) if earlier else (_by_token(key, width), _by_token(value, width))
    if not earlier:
        now.stored.append((key, value, mask, layer))
    bias = now.biases[layer] if now.biases else None
    bias = bias if indices is None else indexers.bias_for(indices)

    def attend(queries: Tensor) -> Any:
        queries = _by_token(queries.transpose(0, 1)[None], width)
        settings = layer, scale, mask.window, mask.is_chunked, softcap
        result = now.cache.attend(
            now.positions, queries, *new, bias, s_aux, now.ahead.get(bool(mask.window)), *settings
        )
        return result[..., : value.shape[-1]]

    if getattr(module, "expand_kv", None) is _keep_latent:
        return _over_latent(module, _by_token(query), attend)[None], None
    return attend(_by_token(query))[None], None


# What these masks would say reaches `_attend` as `indices`, and as `Pass.ahead`.
_MASKS: dict[str, Any] = {
    "build_attention_mask_from_topk": lambda *_, **__: Mask(),
    "blockwise_overlay": lambda _: lambda *_: torch.tensor(False),
}
transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, make_mask)
