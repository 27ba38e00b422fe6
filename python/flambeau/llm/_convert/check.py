"""Checks that a model gives its own logits on the cache: first in PyTorch, and then compiled.

Two sequences are cut into steps, and some steps hold both. In PyTorch, the second also lies at a
far position, which the compiled file could reach only by computing everything before it.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flambeau import _runtime
from flambeau._errors import UnsupportedError
from flambeau._model import Model
from flambeau._objects import wrap
from flambeau.llm._convert.attention import Mask
from flambeau.llm._convert.methods import Step
from flambeau.llm._convert.passes import running
from flambeau.llm._convert.reference_cache import ReferenceCache, sees
from flambeau.llm._convert.rotary import LENGTH_DEPENDENT

_SHORTEST, _LONGEST, _FARTHEST, _TOLERANCE = 12, 160, 2**17, 1e-3
Rows = dict[int, Tensor]
"""A step's new tokens, by sequence."""


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())


class Check:
    def __init__(self, model: Any, source: Tensor | None, generation: _runtime.Generation) -> None:
        """Runs the model as it is."""
        config = model.config.get_text_config(decoder=True)
        names = "sliding_window", "attention_chunk_size", "relative_attention_max_distance"
        edge = max(getattr(config, name, None) or 0 for name in names)
        length = min(edge + _SHORTEST, _LONGEST, generation.positions or _LONGEST)
        ids = torch.randint(
            config.vocab_size, (length + _SHORTEST,), generator=torch.Generator().manual_seed(0)
        )
        # Some models hide a padding token, or do not count it.
        ids[ids == getattr(config, "pad_token_id", None)] = ids.max()
        self._texts, self._source = (ids[:length], ids[length:][:length]), source
        self._has_experts = any(hasattr(module, "experts") for module in model.modules())
        # RoPE that changes with the length has a check of its own.
        kinds = {str(getattr(module, "rope_type", "")) for module in model.modules()}
        can_move = source is None and not generation.positions and not kinds & LENGTH_DEPENDENT
        self._far = max(min(generation.context, _FARTHEST) - length, 0) if can_move else 0
        self._expected = [self._own_logits(model, self._texts[0], 0)]
        with _recorded(model) as self._by_layer:
            self._expected.append(self._own_logits(model, self._texts[1], self._far))
        self.vocabulary = self._expected[0].shape[-1]

    def _own_logits(self, model: Any, ids: Tensor, first: int) -> Any:
        inputs = {"input_ids": ids[None]}
        if self._source is not None:
            inputs = {model.main_input_name: self._source[None], "decoder_input_ids": ids[None]}
        # `generate` gives the positions too, which matters if a model would count them otherwise.
        elif first or "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = first + torch.arange(len(ids))[None]
        return model(**inputs, use_cache=False).logits[0]

    def _in_steps(self, take: Callable[[Rows], Tensor]) -> list[Tensor]:
        """Each text's logits. The first step has only the first text, and the last ends both."""
        a, b = (x.tensor_split([len(x) // 2, len(x) - 1]) for x in self._texts)
        parts: tuple[list[Tensor], ...] = [], []
        for rows in {0: a[0]}, {1: b[0], 0: a[1]}, {1: b[1]}, {0: a[2], 1: b[2]}:
            logits = take(rows).split([len(x) for x in rows.values()])
            for sequence, own in zip(rows, logits, strict=True):
                parts[sequence].append(own)
        return list(map(torch.cat, parts))

    def _agree(self, ours: Tensor, theirs: Tensor) -> bool:
        errors = (ours - theirs).abs().amax(-1)
        # A near tie between two experts may go either way, and then changes that token.
        error = errors.quantile(0.8, interpolation="lower") if self._has_experts else errors.max()
        return bool(error <= _TOLERANCE * theirs.abs().max())

    def in_pytorch(self, model: Any, cache: ReferenceCache, biases: Sequence[Tensor]) -> None:
        def take(rows: Rows) -> Any:
            counts = torch.tensor([len(x) for x in rows.values()])
            lengths = torch.tensor([len(self._texts[x]) for x in rows]).repeat_interleave(counts)
            shifts = torch.tensor([x * self._far for x in rows]).repeat_interleave(counts)
            logits = step_in_pytorch(Step(model, cache, biases), rows, lengths, shifts)
            if len(rows) == 1:  # transformers adds the ends of sequences to a mask.
                for mask in {mask for _, _, mask, _ in running.get().stored}:
                    _check_mask(mask)
            return logits

        with _recorded(model) as by_layer:
            ours = self._in_steps(take)
        if all(map(self._agree, ours, self._expected)):
            return
        differing = (
            name
            for name, theirs in self._by_layer.items()
            if name in by_layer
            and not torch.allclose(
                by_layer[name], theirs, 0, _TOLERANCE * float(theirs.abs().max())
            )
        )
        raise UnsupportedError(
            f"{next(differing, 'it')} gives other results on the cache than by itself; it may mix "
            "tokens or count positions in a way of its own"
        )

    def compiled(self, model: Model, is_exact: bool) -> None:
        """A model that rounds is compared only with itself, on each text alone and in one step."""
        decoder = _runtime.Decoder(model._native)
        is_speech = self._source is not None and self._source.is_floating_point()
        settings = _runtime.Generation.of(model._native)
        assert settings is not None
        source_tokens = settings.source_positions if is_speech else _LONGEST
        cache: Any = wrap(
            decoder.new_cache((4 * _LONGEST + source_tokens) // _runtime.PAGE_TOKENS + 5, 4)
        )
        sequences, source = [cache.add() for _ in range(4)], cache.add()
        if self._source is not None:
            numbers = self._source.flatten().tolist()
            decoder.encode(
                cache._handle(), source, *(([], numbers) if is_speech else (numbers, []))
            )

        def take(rows: Rows) -> Tensor:
            given = [
                (sequences[i], ids.tolist(), len(ids), len(self._texts[i % 2]), source)
                for i, ids in rows.items()
            ]
            return torch.from_numpy(decoder.step(cache._handle(), given)).nan_to_num()

        ours = self._in_steps(take)
        alone = [take({2 + i: text}) for i, text in enumerate(self._texts)]
        if not all(map(self._agree, ours, alone)):
            raise UnsupportedError("its compiled logits depend on what else is in the step")
        if is_exact and not self._agree(ours[0], self._expected[0]):
            raise UnsupportedError("its compiled logits differ from those of transformers")


def step_in_pytorch(step: Step, rows: Rows, lengths: Tensor, shifts: Tensor | None = None) -> Any:
    ids, counts = torch.cat(list(rows.values())), torch.tensor([len(x) for x in rows.values()])
    sequences, keep, span = torch.tensor(list(rows)), torch.arange(len(ids)), torch.zeros(_LONGEST)
    return step(ids, sequences, counts, keep, None, lengths, span, shifts=shifts)


@contextlib.contextmanager
def _recorded(model: Any) -> Iterator[dict[str, Tensor]]:
    """Collects the result of each layer and its parts for the last token, in the order of
    running."""
    results: dict[str, Tensor] = {}

    def note(name: str, _module: Any, _args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.ndim == 3 and output.is_floating_point():
            results[name] = output[0, -1].clone()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if any(part.isdigit() for part in name.split(".")[-2:]):
                hooks.enter_context(
                    module.register_forward_hook(lambda *x, name=name: note(name, *x))
                )
        yield results


def _check_mask(mask: Mask) -> None:
    """Checks that the mask is causal, on both sides of the window's edge, however far that is."""
    if mask.allows is None:
        return
    places = torch.tensor([max(n * mask.window + k, 0) for n in range(3) for k in range(-2, 3)])
    zero, query, key = torch.tensor(0), places[:, None], places[None]
    if not torch.equal(
        mask.allows(zero, zero, query, key), sees(query, key, mask.window, mask.is_chunked)
    ):
        raise UnsupportedError("its mask is not causal, a sliding window or chunks")
