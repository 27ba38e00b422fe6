"""An embedding model, a reranker or a classifier, as the method of src/generate/encoder.h."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import Dim
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from flambeau import _compiler, _runtime
from flambeau._errors import UnsupportedError
from flambeau._model import Model
from flambeau.llm._convert import ragged, weights
from flambeau.llm._convert.check import agree
from flambeau.llm._convert.exports import imported
from flambeau.llm._convert.methods import COUNTING
from flambeau.llm._convert.passes import Pass, files_of, running
from flambeau.llm._convert.quantised import stored
from flambeau.llm._convert.sentence_modules import SentenceModules, activation_named
from flambeau.llm._convert.tokenizer import lowering_case

_LENGTHS = 150, 3, 37  # Of the texts that are checked.
_UNLIMITED = 2**17  # For a model that states no length.
_HOW_CLASSIFIERS_POOL = "cls", "last_but_padding", "mean"


def _pooled(mode: str, states: Tensor, ids: Tensor, owners: Tensor, *rest: Any) -> Tensor:
    spans, bounds, padding = rest
    places, (firsts, ends) = torch.arange(states.shape[0]), bounds.unbind(1)
    if mode in ("cls", "lasttoken"):
        return states[firsts if mode == "cls" else ends - 1]
    if mode == "last_but_padding":
        return states[firsts.scatter_reduce(0, owners, places * (ids != padding), "amax")]
    counts = (places >= firsts[owners])[:, None]
    zeros = states.new_zeros(firsts.shape[0], states.shape[1])
    if mode == "max":
        rows = torch.where(counts, states, -torch.inf)
        return (zeros - torch.inf).scatter_reduce(0, owners[:, None].expand_as(rows), rows, "amax")
    weight = counts * ((places - spans[:, 0] + 1.0)[:, None] if mode == "weightedmean" else 1.0)
    total = zeros[:, :1].index_add(0, owners, weight)
    divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    return zeros.index_add(0, owners, states * weight) / divisor


class _Rows(torch.nn.Module):
    """An embedding model's vectors, or a classifier's logits."""

    def __init__(self, model: Any, modules: SentenceModules, has_types: bool) -> None:
        super().__init__()
        self.model, self.layers, self.pooling = model, modules.layers, modules.pooling
        self.classifies = type(model).__name__.endswith("ForSequenceClassification")
        self.packs, self._width = False, modules.of_model.get("truncate_dim")
        self._base = [model.base_model if self.classifies else model]  # It is no second child.
        self._taken = inspect.signature(self._base[0].forward).parameters
        self._has_types = has_types and "token_type_ids" in self._taken
        has_counting = any(hasattr(x, COUNTING) for x in model.modules())
        self.skipped_positions = 0
        """RoBERTa's positions start after its padding token's id."""
        if has_counting or any(COUNTING in x for x in files_of(model)):
            self.skipped_positions = self._base[0].embeddings.padding_idx + 1

    def forward(
        self, ids: Tensor, types: Tensor, owners: Tensor, spans: Tensor, pooled: Tensor
    ) -> Any:
        running.set(Pass(None, torch.zeros(0), spans=spans))
        arguments: dict[str, Any] = {"input_ids": ids[None]}
        arguments |= {"use_cache": False} if "use_cache" in self._taken else {}
        arguments |= {"token_type_ids": types[None]} if self._has_types else {}
        if self.classifies and not self.packs:
            return self.model(**arguments).logits
        if self.packs:
            arguments["position_ids"] = self._positions(ids, spans[:, 0])[None]
        states = self._base[0](**arguments).last_hidden_state[0]
        padding = self.model.config.get_text_config().pad_token_id
        given = states, ids, owners, spans, pooled, -1 if padding is None else padding
        rows = torch.cat([_pooled(mode, *given) for mode in self.pooling], 1)
        return (
            self._logits(rows[:, None]) if self.classifies else self.layers(rows)[:, : self._width]
        )

    def _positions(self, ids: Tensor, firsts: Tensor) -> Tensor:
        if not self.skipped_positions:
            return (torch.arange(ids.shape[0]) - firsts).clamp(min=0)  # For invented inputs.
        counts = (ids != self.skipped_positions - 1).long()
        totals = counts.cumsum(0)
        return (totals - (totals - counts)[firsts]) * counts + self.skipped_positions - 1

    def _logits(self, states: Tensor) -> Any:
        """The model's own head gets the pooled rows, as a batch of texts of one token each."""
        pooler = getattr(self._base[0], "pooler", None)
        outputs = BaseModelOutputWithPoolingAndCrossAttentions(states, pooler and pooler(states))
        ones = torch.ones(states.shape[:2], dtype=torch.int64)
        with (
            mock.patch.object(self._base[0], "forward", return_value=outputs),
            mock.patch.object(self.model.config.get_text_config(), "pad_token_id", 0),
        ):
            return self.model(input_ids=ones, attention_mask=ones).logits


class _Main(torch.nn.Module):
    def __init__(self, rows: _Rows, activation: torch.nn.Module) -> None:
        super().__init__()
        self.rows, self.activation = rows, activation

    def forward(
        self, ids: Tensor, types: Tensor, owners: Tensor, spans: Tensor, pooled: Tensor
    ) -> Any:
        inputs = {"ids": ids, "types": types, "owners": owners, "spans": spans, "pooled": pooled}
        rows = weights.call_in_float32(self.rows, **inputs)
        if not self.rows.classifies:
            return rows
        are_apart = (
            rows.shape[1] == 1
            or self.rows.model.config.problem_type == "multi_label_classification"
        )
        return torch.cat(
            [self.activation(rows), rows.sigmoid() if are_apart else rows.softmax(1)], 1
        )


def _inputs_for(texts: list[Tensor]) -> dict[str, Tensor]:
    """As the engine makes them. A text has a row of an id and a type for each token."""
    counts = torch.tensor([len(x) for x in texts])
    bounds = torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)], 1)
    owners = torch.arange(len(texts)).repeat_interleave(counts)
    ids, types = torch.cat(texts).unbind(1)
    return {
        "ids": ids.clone(),
        "types": types.clone(),
        "owners": owners,
        "spans": bounds[owners],
        "pooled": bounds,
    }


class EncoderConversion:
    def __init__(self, model: Any, folder: Path, assets: dict[str, str]) -> None:
        """Runs the model as it is, on one text at a time. It may change the tokenizer's asset."""
        modules, config = SentenceModules(folder), model.config.get_text_config()
        tokenizer = json.loads(assets.get("text.json", "{}"))
        if tokenizer and modules.of_transformer.get("do_lower_case"):
            assets["tokenizer.json"] = lowering_case(assets["tokenizer.json"])
        self._rows = rows = _Rows(model, modules, tokenizer.get("has_types", False))
        labels = [
            str(model.config.id2label[i]) for i in range(model.config.num_labels)
        ] * rows.classifies
        self._main = _Main(rows, _activation_of(model.config, modules))
        positions = getattr(config, "max_position_embeddings", None) or _UNLIMITED
        stated = modules.of_transformer.get("max_seq_length") or tokenizer.get("most_tokens")
        most = int(min(stated or _UNLIMITED, positions - rows.skipped_positions))
        random, kinds = torch.Generator().manual_seed(0), getattr(config, "type_vocab_size", 1)
        self._texts = []
        for length in _LENGTHS:
            ids = torch.randint(config.vocab_size, (min(length, most),), generator=random)
            types = (torch.arange(len(ids)) * 2 >= len(ids)) & (kinds > 1)
            self._texts.append(torch.stack([ids, types.long()], 1))
        self._expected = torch.cat([self._main(**_inputs_for([x])) for x in self._texts])
        self.settings = {
            "labels": labels,
            "width": self._expected.shape[1],
            "vocabulary": config.vocab_size,
            "most_tokens": most,
            "truncates_start": tokenizer.get("truncates_start", False),
            "prompts": modules.of_model.get("prompts") or {},
            "default_prompt": modules.of_model.get("default_prompt_name"),
            "pools_prompt": modules.pools_prompt,
            "normalises": modules.normalises,
            "packs": False,
        }

    def pack(self) -> None:
        """Lets a step have many texts."""
        rows, inputs = self._rows, _inputs_for(self._texts)
        ragged.switch_on(rows._base[0], self.settings["most_tokens"])
        rows.packs = self.settings["packs"] = True
        self._main(**_inputs_for(self._texts[1:2]))
        choices = [[x] for x in _HOW_CLASSIFIERS_POOL] if rows.classifies else [rows.pooling]
        for choice in choices:
            rows.pooling = choice
            if agree(self._main(**inputs), self._expected):
                return
        raise UnsupportedError("it gives other results for texts that lie end to end")

    def method(self) -> _compiler.Module:
        weights.unwrap(self._rows.model)
        inputs = _inputs_for(self._texts if self._rows.packs else self._texts[:1])
        shapes: dict[str, Any] = {name: {0: Dim.DYNAMIC} for name in inputs}
        shapes["pooled"] = shapes["pooled"] if self._rows.packs else None
        return imported("main", self._main, inputs, shapes, ragged.OPERATORS | stored.OPERATORS)

    def check_compiled(self, model: Model, is_exact: bool) -> None:
        """A model that rounds is compared only with itself."""
        encoder = _runtime.Encoder(model._native, self._rows.packs)

        def rows_of(texts: list[Tensor]) -> Tensor:
            request = encoder.submit([(*x.T.tolist(), 0) for x in texts])
            while encoder.step():
                pass
            return torch.from_numpy(request.rows())

        alone = torch.cat([rows_of([x]) for x in self._texts])
        if not agree(rows_of(self._texts), alone):
            raise UnsupportedError("its compiled results depend on what else is in the step")
        if is_exact and not agree(alone, self._expected):
            raise UnsupportedError("its compiled results differ from those of transformers")


def _activation_of(config: Any, modules: SentenceModules) -> torch.nn.Module:
    """For a reranker's scores. sentence-transformers has kept its name in three places."""
    name = (
        modules.of_model.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return activation_named(
        name or ("torch.nn.Sigmoid" if config.num_labels == 1 else "torch.nn.Identity")
    )
