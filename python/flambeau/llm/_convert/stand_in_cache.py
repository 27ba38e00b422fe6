"""The model runs with no cache of transformers'. A layer that cannot do without gets this one."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from flambeau.llm._convert.indexers import CachedKeys
from flambeau.llm._convert.passes import running


class _StandIn:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"it keeps something in transformers' cache that Flambeau lacks ({name})"
        )

    @staticmethod
    def get_seq_length(*_: Any) -> Tensor:
        """Each token's position is then this plus its index among the new tokens, as layers
        expect."""
        positions = running.get().positions
        return positions - torch.arange(positions.shape[0])

    @staticmethod
    def update(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    @staticmethod
    def get_compression_tail(*_: Any, **__: Any) -> None:
        return None

    @staticmethod
    def update_compressed_states(keys: Tensor, *_: Any, **__: Any) -> CachedKeys:
        return CachedKeys(keys)


def supply(model: torch.nn.Module) -> None:
    """To each layer whose code asks the cache for its length, or keeps an indexer's keys in it."""

    def with_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        call.arguments["cache" if "cache" in call.signature.parameters else "past_key_values"] = (
            _StandIn()
        )
        return call.args, call.kwargs

    for module in model.modules():
        used = inspect.unwrap(type(module).forward).__code__.co_names
        is_layer = hasattr(module, "layer_idx") and not isinstance(
            module, transformers.PreTrainedModel
        )
        if is_layer and {"get_seq_length", "update_compressed_states"}.intersection(used):
            module.register_forward_pre_hook(with_cache, with_kwargs=True)
