"""Switches a model to the KV cache, and checks in PyTorch that its logits are unchanged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flambeau._errors import UnsupportedError
from flambeau._runtime import Generation
from flambeau.llm._convert import attention, rotary
from flambeau.llm._convert.caches import DenseCache, sees
from flambeau.llm._convert.methods import Encode, Step

_LONGEST_CHECK = 160
Groups = dict[tuple[int, int, int], list[int]]
"""Maps (kv_heads, head_dim, window) to the layers that have them."""


def switch_to_cache(
    model: Any, source: Tensor | None, generation: Generation
) -> tuple[Groups, list[Tensor]]:
    """Returns the cache's groups, and the layers' relative position biases."""
    config = model.config.get_text_config(decoder=True)
    _refuse_by_config(config)
    farthest = getattr(config, "relative_attention_max_distance", 0)
    edge = max(getattr(config, "sliding_window", None) or 0, farthest)
    length = min(edge + 12, _LONGEST_CHECK, generation.positions or _LONGEST_CHECK)
    ids = torch.randint(config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids[None]}
    if source is not None:
        inputs = {model.main_input_name: source[None], "decoder_input_ids": ids[None]}
    expected = model(**inputs, use_cache=False).logits[0]

    attention.switch_on(model)
    if model._can_set_experts_implementation():
        model.set_experts_implementation("grouped_mm")
    rotary.scale_by_token(model, generation)
    cache = DenseCache()
    if source is not None:
        Encode(model, cache)(source, None, None)
    biases = _biases_by_distance(model, cache, farthest) if farthest else []
    parts = []
    for chunk in ids.tensor_split([length // 2, length - 2, length - 1]):
        parts.append(_step(Step(model, cache, biases), chunk, length))
        masks = attention.running.get().masks
        if len(masks) != getattr(config, "num_decoder_layers", config.num_hidden_layers):
            raise UnsupportedError(
                "its layers do not each call transformers' attention interface once"
            )
    for mask in set(masks):
        _check_mask(mask)
    if not (torch.cat(parts) - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise UnsupportedError("it gives other logits on a cache of keys and values than by itself")

    generation.vocabulary, groups = expected.shape[-1], Groups()
    for layer, mask in enumerate(masks):
        *_, kv_heads, head_dim = cache.layers[layer].shape
        window = mask.window if source is None else 0
        groups.setdefault((kv_heads, head_dim, window), []).append(layer)
    shapes = {held.shape[2:] for held in [*cache.layers.values(), *cache.source]}
    if cache.source and len(shapes) > 1:
        raise UnsupportedError("its decoder's layers and its source have keys of different shapes")
    return groups, biases


def _step(step: Step, ids: Tensor, length: int) -> Any:
    return step(ids, None, None, torch.arange(len(ids)), None, torch.full_like(ids, length))


def _refuse_by_config(config: Any) -> None:
    known = {"full_attention", "sliding_attention"}
    if kinds := set(getattr(config, "layer_types", None) or ()) - known:
        raise UnsupportedError(f"it has layers of the type {', '.join(sorted(kinds))}")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("it has attn_temperature_tuning")


def _check_mask(mask: attention.Mask) -> None:
    """Checks that the mask is causal, on both sides of the window's edge, however far that is."""
    places = torch.tensor([max(n * mask.window + k, 0) for n in range(3) for k in range(-2, 3)])
    zero = torch.tensor(0)
    allowed = mask.allows(zero, zero, places[:, None], places[None])
    if not torch.equal(allowed, sees(places[:, None], places, mask.window)):
        raise UnsupportedError("its mask is neither causal nor a sliding window")


def _biases_by_distance(model: Any, filled: DenseCache, farthest: int) -> list[Tensor]:
    """T5's relative position biases, as the last token of a long sequence gets them.

    They are constant beyond the distance `farthest`.
    """
    cache = DenseCache()
    cache.source = filled.source
    _step(Step(model, cache), torch.zeros(farthest + 2, dtype=torch.int64), farthest + 2)
    tables = [bias[0, :, -1].flip(-1) for bias in attention.running.get().given_biases]
    if not all(torch.equal(table[:, -1], table[:, -2]) for table in tables):
        raise UnsupportedError("its attention's bias keeps changing with the distance")
    return tables
