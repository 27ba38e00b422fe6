"""Switches a transformers model to the cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flambeau._errors import UnsupportedError
from flambeau._runtime import Generation
from flambeau.llm._convert import (
    attention,
    indexers,
    own_attention,
    recurrent,
    rotary,
    stand_in_cache,
)
from flambeau.llm._convert.caches import Group
from flambeau.llm._convert.check import Check, step_in_pytorch
from flambeau.llm._convert.methods import Encode, Step
from flambeau.llm._convert.passes import replace_functions, running
from flambeau.llm._convert.reference_cache import ReferenceCache


def switch_to_cache(
    model: Any, source: Tensor | None, generation: Generation, page_dtype: str, check: Check
) -> tuple[dict[Group, list[int]], list[Tensor]]:
    """Returns the layers of each of the cache's groups, and their relative position biases."""
    decoder = model.get_decoder() if "text_config" in model.config.sub_configs else model
    if source is None and not decoder._can_set_attn_implementation():
        own_attention.switch_on(model)
    else:
        stand_in_cache.supply(model)
    indexers.check_selection(model)
    attention.switch_on(model)
    replace_functions(model, recurrent.REPLACEMENTS | indexers.REPLACEMENTS)
    if model._can_set_experts_implementation():
        model.set_experts_implementation("grouped_mm")
    rotary.scale_by_token(model, generation)
    cache = ReferenceCache(page_dtype)
    if source is not None:
        Encode(model, cache)(source, None, None)
    config = model.config.get_text_config(decoder=True)
    farthest = getattr(config, "relative_attention_max_distance", 0)
    biases = _biases_by_distance(model, cache, farthest) if farthest else []
    check.in_pytorch(model, cache, biases)

    groups: dict[Group, list[int]] = {}
    for layer, group in sorted(cache.groups.items(), key=lambda x: bool(x[1].state_elements)):
        groups.setdefault(group, []).append(layer)
    # transformers' cache then drops old keys that its mask lets a prompt see, so it has no one
    # answer.
    window = 0 if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    if window and source is None and not any(group.window for group in groups):
        generation.positions = generation.context = min(window, generation.context or window)
    shapes = {x[:2] for x in groups} | {held.shape[2:] for held in cache.source}
    if cache.source and (len(shapes) > 1 or len(cache.source) != len(cache.groups)):
        raise UnsupportedError("its decoder's layers and its source have keys of different shapes")
    return groups, biases


def _biases_by_distance(model: Any, filled: ReferenceCache, farthest: int) -> list[Tensor]:
    """T5's relative position biases, as the last token of a long sequence gets them.

    They are constant beyond the distance `farthest`.
    """
    cache, ids = ReferenceCache("float32"), torch.zeros(farthest + 2, dtype=torch.int64)
    cache.source = filled.source
    step_in_pytorch(Step(model, cache), {0: ids}, ids + len(ids))
    tables = [bias[0, :, -1].flip(-1) for bias in running.get().given_biases]
    if not all(torch.equal(table[:, -1], table[:, -2]) for table in tables):
        raise UnsupportedError("its attention's bias keeps changing with the distance")
    return tables
