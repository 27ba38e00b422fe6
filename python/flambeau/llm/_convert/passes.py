"""One forward pass of a transformers model over the cache, and the functions that it replaces."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Pass:
    """To the model, the new tokens of all sequences are one sequence in a batch of one."""

    cache: Any
    """It has the functions of caches.py."""
    positions: Tensor
    lengths: Tensor | None = None
    span: Tensor | None = None
    """These two are inputs of the step, which src/generate/decoder.h describes."""
    encoder: Collection[torch.nn.Module] = ()
    biases: Sequence[Tensor] = ()
    """Each layer's table of relative position biases, if the model has them."""
    ahead: Mapping[bool, Tensor] = field(default_factory=dict)
    """How many later tokens each one sees, in the layers with a sliding window or without one."""
    layers: Iterator[int] = field(default_factory=itertools.count)
    """Numbers the cache's layers, in the order in which they are used."""
    stored: list[tuple[Tensor, Tensor, Any, int]] = field(default_factory=list)
    """The keys, values, mask and layer of each attention that has stored its own."""
    given_biases: list[Tensor] = field(default_factory=list)
    uses_span: bool = False
    spans: Tensor | None = None
    """An encoder's input, which src/generate/encoder.h describes."""
    has_windows: bool = False
    """Whether a vision tower attends within windows of its image."""


running: ContextVar[Pass] = ContextVar("pass")


def files_of(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The globals of each file that defines a part of the model, or its masks."""
    names = {"transformers.masking_utils", *(type(x).__module__ for x in model.modules())}
    return [vars(sys.modules[name]) for name in names]


def replace_functions(
    model: torch.nn.Module, replacements: Mapping[str, Callable[..., Any]]
) -> None:
    """Replaces the functions of these names in the files that define the model.

    That takes effect only within a pass, so the process's other models and threads are unaffected.
    """
    for functions in files_of(model):
        for key in replacements.keys() & functions.keys():
            if not isinstance(functions[key], functools.partial):
                functions[key] = functools.partial(_call, functions[key], replacements[key])


def _call(original: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (original if running.get(None) is None else replacement)(*args, **kwargs)
