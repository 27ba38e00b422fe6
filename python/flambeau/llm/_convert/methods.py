"""A transformers model's forward, as the methods that src/generate/decoder.h describes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from flambeau.llm._convert.attention import Pass, running
from flambeau.llm._convert.weights import call_in_float32


class _Method(torch.nn.Module):
    def __init__(self, model: Any, cache: Any, biases: Sequence[Tensor] = ()) -> None:
        """`cache` has the functions of caches.py."""
        super().__init__()
        self.model, self._cache, self._biases = model, cache, biases

    def _begin(self, attend: Any, attend_to_source: Any, positions: Tensor, lengths: Any) -> None:
        has_encoder = self.model.config.is_encoder_decoder
        encoder = set(self.model.get_encoder().modules()) if has_encoder else ()
        running.set(Pass(attend, attend_to_source, positions, lengths, encoder, self._biases))


class Step(_Method):
    def forward(
        self,
        ids: Tensor,
        sequences: Tensor,
        counts: Tensor,
        keep: Tensor,
        cache: Tensor,
        lengths: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Any:
        def attend_to_source(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Any:
            return self._cache.attend_to_source(query, *settings)

        has_encoder = self.model.config.is_encoder_decoder
        positions = self._cache.begin(ids, sequences, counts, sources, cache)
        self._begin(partial(self._cache.attend, positions), attend_to_source, positions, lengths)
        if has_encoder:
            return self._decode(ids, positions, keep)
        arguments = {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "logits_to_keep": keep,
        }
        return call_in_float32(self.model, **arguments, use_cache=False).logits[0]

    def _decode(self, ids: Tensor, positions: Tensor, keep: Tensor) -> Any:
        """Most encoder-decoders take neither positions nor rows to keep, so hooks supply them."""

        def place(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if kwargs.get("position_ids") is not None:
                kwargs["position_ids"] = positions.expand_as(kwargs["position_ids"])

        # A dummy encoder output. The keys and values computed from it are replaced by cached ones.
        unused: Any = torch.zeros(1, 2, self.model.get_encoder().config.hidden_size)
        arguments = {"encoder_outputs": BaseModelOutput(unused), "decoder_input_ids": ids[None]}
        if "decoder_position_ids" in inspect.signature(self.model.forward).parameters:
            arguments["decoder_position_ids"] = positions[None]
        with contextlib.ExitStack() as hooks:
            head = self.model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][:, keep]))
            if table := getattr(self.model.get_decoder(), "embed_positions", None):
                hooks.enter_context(table.register_forward_pre_hook(place, with_kwargs=True))
            return call_in_float32(self.model, **arguments, use_cache=False).logits[0]


class Encode(_Method):
    """Runs the whole model, but keeps only the encoder and cross-attention's keys and values."""

    def forward(self, source: Tensor, sequences: Tensor, cache: Tensor) -> Any:
        keys, values = [], []

        def note(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            keys.append(key)
            values.append(value)
            return query

        start = torch.zeros(1, dtype=torch.int64)
        self._begin(lambda query, *_: query, note, start, start + 1)
        arguments = {self.model.main_input_name: source[None], "decoder_input_ids": start[None]}
        call_in_float32(self.model, **arguments, use_cache=False)
        return self._cache.store_source(keys, values, sequences, cache)
