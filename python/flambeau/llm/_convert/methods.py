"""A transformers model's forward, as the methods that src/generate/decoder.h describes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from flambeau.llm._convert.passes import Pass, running
from flambeau.llm._convert.weights import call_in_float32

COUNTING = "create_position_ids_from_input_ids"


class _Method(torch.nn.Module):
    def __init__(self, model: Any, cache: Any) -> None:
        """`cache` has the functions of caches.py."""
        super().__init__()
        self.model, self._cache = model, cache

    def _encoder(self) -> set[torch.nn.Module]:
        has_encoder = self.model.config.is_encoder_decoder
        return set(self.model.get_encoder().modules()) if has_encoder else set()


class Step(_Method):
    def __init__(
        self,
        model: Any,
        cache: Any,
        biases: Sequence[Tensor] = (),
        has_axes: bool = False,
        both_ways: Collection[bool] = (),
    ) -> None:
        """vision.py finds the last two arguments."""
        super().__init__(model, cache)
        self._biases, self._has_axes, self._both_ways = biases, has_axes, both_ways

    def forward(
        self,
        ids: Tensor,
        sequences: Tensor,
        counts: Tensor,
        keep: Tensor,
        cache: Tensor,
        lengths: Tensor | None = None,
        span: Tensor | None = None,
        sources: Tensor | None = None,
        features: Tensor | None = None,
        layout: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> Any:
        """`shifts` are added to the positions that the model sees, but not to those in the
        cache."""
        positions = self._cache.begin(ids, sequences, counts, sources, cache)
        encoder, ahead = self._encoder(), {}
        if layout is not None:
            ahead = dict.fromkeys(self._both_ways, (layout[:, 0] - 1).clamp(min=0))
        running.set(Pass(self._cache, positions, lengths, span, encoder, self._biases, ahead))
        positions = positions if shifts is None else positions + shifts
        prefix, arguments = "decoder_" if encoder else "", dict[str, Any](use_cache=False)
        arguments[f"{prefix}input_ids"] = ids[None]
        taken = inspect.signature(self.model.forward).parameters
        takes_positions = f"{prefix}position_ids" in taken
        if takes_positions:
            by_axis = layout[:, 1:].T if layout is not None and self._has_axes else positions
            arguments[f"{prefix}position_ids"] = by_axis.unsqueeze(-2)
        if encoder:
            # A dummy. The keys and values that are computed from it are replaced by cached ones.
            unused: Any = torch.zeros(1, 2, self.model.get_encoder().config.hidden_size)
            arguments["encoder_outputs"] = BaseModelOutput(unused)
        with contextlib.ExitStack() as hooks:
            if "logits_to_keep" in taken:
                arguments["logits_to_keep"] = keep
            else:
                head = self.model.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][:, keep]))
            for hook in () if takes_positions else self._supply(positions, encoder):
                hooks.enter_context(hook)
            for hook in () if features is None else self._merge(features, layout):
                hooks.enter_context(hook)
            return call_in_float32(self.model, **arguments).logits[0]

    def _supply(self, positions: Tensor, encoder: set[torch.nn.Module]) -> Iterator[Any]:
        """A model that takes no positions counts the tokens. Its tables get the positions
        instead."""

        def place(module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
            if "position_ids" in inspect.signature(module.forward).parameters:
                own = kwargs.get("position_ids")
                usual = positions[None] if hasattr(module, "rotary_emb") else positions
                kwargs["position_ids"] = usual if own is None else positions.expand_as(own)

        def after_padding(ids: Tensor, padding: int, *_: Any) -> Tensor:
            return (positions + 1) * (ids != padding) + padding

        for name, module in self.model.named_modules():
            uses_positions = name.endswith("embed_positions") or hasattr(module, "rotary_emb")
            if module not in encoder and uses_positions:
                yield module.register_forward_pre_hook(place, with_kwargs=True)
            if module not in encoder and hasattr(module, COUNTING):
                yield mock.patch.object(module, COUNTING, after_padding)

    def _merge(self, features: Tensor, layout: Any) -> Iterator[Any]:
        """An image's features replace its tokens' embeddings. Further ones are added after the
        first layers."""
        decoder = self.model.get_decoder()

        def merge(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
            texts = kwargs["inputs_embeds"]
            first, *further = features.split(texts.shape[-1], -1)
            kwargs["inputs_embeds"] = torch.where(layout[:, :1] > 0, first, texts)
            if further:
                kwargs["deepstack_visual_embeds"] = further

        yield decoder.register_forward_pre_hook(merge, with_kwargs=True)
        if hasattr(decoder, "_deepstack_process"):  # A text's features are zeros.
            yield mock.patch.object(decoder, "_deepstack_process", lambda x, _, more: x + more)


class Encode(_Method):
    """Runs the whole model, but keeps only the encoder and cross-attention's keys and values."""

    def forward(self, source: Tensor, sequences: Tensor, cache: Tensor) -> Any:
        keys, values = [], []

        def note(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            keys.append(key)
            values.append(value)
            return query

        start = torch.zeros(1, dtype=torch.int64)
        recorder = SimpleNamespace(attend=lambda _, query, *__: query, attend_to_source=note)
        running.set(Pass(recorder, start, start + 1, encoder=self._encoder()))
        arguments = {self.model.main_input_name: source[None], "decoder_input_ids": start[None]}
        call_in_float32(self.model, **arguments, use_cache=False)
        return self._cache.store_source(keys, values, sequences, cache)
