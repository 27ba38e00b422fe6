"""RoPE whose scaling changes with a sequence's length.

transformers scales a whole call for its longest sequence, and remembers that scaling. Here each
token is given the length of its own sequence, so that it does not depend on the rest of the batch.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from flambeau._errors import UnsupportedError
from flambeau._runtime import Generation, Rotary
from flambeau.llm._convert.passes import running

LENGTH_DEPENDENT = {"dynamic", "longrope"}


def scaled_context(rope: dict[str, Any], longest: int) -> int:
    """The context that RoPE's scaling gives a model whose configuration states `longest`."""
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    unscaled = rope.get("original_max_position_embeddings", longest) if kind == "yarn" else longest
    return (
        max(longest, int(unscaled * factor)) if kind in ("linear", "dynamic", "yarn") else longest
    )


def scale_by_token(model: Any, generation: Generation) -> None:
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict) and LENGTH_DEPENDENT & set(kind.values()):
            raise UnsupportedError("its rotary embedding changes with the length in some layers")
        if str(kind) not in LENGTH_DEPENDENT:
            continue
        config = module.config
        if kind == "dynamic":
            generation.rotary, threshold = Rotary.DYNAMIC, config.max_position_embeddings
        else:
            # Phi-3 and similar models override this method to drop the cache at that length.
            usual = transformers.GenerationMixin.prepare_inputs_for_generation
            restarts = type(model).prepare_inputs_for_generation is not usual
            generation.rotary = Rotary.LONG_FROM_START if restarts else Rotary.LONG
            threshold = config.rope_parameters["original_max_position_embeddings"]
        generation.rotary_length = threshold
        module.forward = partial(_forward, _embedding_like(module, threshold))


def _forward(embed: Any, x: Tensor, position_ids: Tensor) -> Any:
    return embed(position_ids, running.get().lengths)


def _embedding_like(module: Any, threshold: int) -> Any:
    """A function of the positions and the lengths that agrees with the module's own.

    Past the threshold, a model changes the frequencies, the amplitude or both.
    """
    lengths = threshold, threshold + 1, 3 * threshold
    positions = [torch.tensor([[0, 1, min(7, length - 1), length - 1]]) for length in lengths]
    theirs = [copy.deepcopy(module)(torch.zeros(1), x) for x in positions]
    amplitudes = [float(cos[0, 0, 0]) for cos, _ in theirs[:2]]
    for stretches in True, False:
        embed = partial(_embed, module, threshold, stretches, amplitudes)
        ours = [embed(x, torch.full((4,), n)) for x, n in zip(positions, lengths, strict=True)]
        # The last position only sets the length. Its large angles show any rounding.
        if all(
            a.shape == b.shape and torch.allclose(a[:, :-1], b[:, :-1], atol=1e-5)
            for pairs in zip(ours, theirs, strict=True)
            for a, b in zip(*pairs, strict=False)
        ):
            return embed
    raise UnsupportedError(f"its {module.rope_type} rotary embedding has a form of its own")


def _embed(
    module: Any,
    threshold: int,
    stretches: bool,
    amplitudes: list[float],
    positions: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    lengths, frequencies = lengths[:, None], module.original_inv_freq
    if stretches:
        of_length: Any = partial(ROPE_INIT_FUNCTIONS[module.rope_type], module.config)
        long, _ = of_length(seq_len=lengths if module.rope_type == "dynamic" else threshold + 1)
        frequencies = torch.where(lengths > threshold, long, frequencies)
    angles = torch.cat([positions[..., None] * frequencies] * 2, -1)
    amplitude = torch.where(lengths > threshold, amplitudes[1], amplitudes[0])
    return angles.cos() * amplitude, angles.sin() * amplitude
