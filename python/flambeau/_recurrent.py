"""Lets an export keep a recurrent layer's length dynamic, and trace packed sequences.

PyTorch finds a layer's output sizes by running it step by step, which fixes the length. So such
a call is recorded as one operator of our own, whose sizes follow from a rule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_LAYERS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


@torch.library.custom_op("flambeau::recurrent_layers", mutates_args=())
def _layers(
    kind: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """The input is [length, batch, features]. At step t, `batch_sizes[t]` sequences are active."""
    settings = hx if kind == "lstm" else hx[0], params, has_biases, num_layers, dropout, train
    if batch_sizes is None:
        return list(getattr(torch, kind)(input, *settings, bidirectional, False))
    packed = input[_steps_taken(batch_sizes, input.shape[1])]
    output, *states = getattr(torch, kind)(packed, batch_sizes, *settings, bidirectional)
    return [_padded(output, batch_sizes, input.shape[1], 0), *states]


@_layers.register_fake
def _sizes_of_layers(*arguments: Any) -> list[Tensor]:
    _, x, _, states, *_, bidirectional = arguments
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if bidirectional else 1))
    return [output, *(state.new_empty(state.shape) for state in states)]


def _steps_taken(batch_sizes: Tensor, batch: Any) -> Tensor:
    return torch.arange(batch, device=batch_sizes.device) < batch_sizes[:, None]


def _padded(data: Tensor, batch_sizes: Tensor, batch: Any, padding: float) -> Tensor:
    taken = _steps_taken(batch_sizes, batch).to(data.device)
    starts = (batch_sizes.cumsum(0) - batch_sizes).to(data.device)
    rows = data[(starts[:, None] + torch.arange(batch, device=data.device)) * taken]
    return rows.masked_fill(~taken[(..., *[None] * (data.ndim - 1))], padding)


class Recurrences:
    """Stands in for PyTorch's functions during one export."""

    def __init__(self) -> None:
        # Maps each packed sequence's `batch_sizes` to its first element, as a symbolic size.
        self._batches: dict[Tensor, Any] = {}

    def replacement(self, function: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
        if function is torch._pack_padded_sequence:
            return self._pack
        if function is Tensor.__getitem__ and args[0] in self._batches and args[1] == 0:
            return lambda batch_sizes, _: self._batches[batch_sizes]
        is_packed = len(args) > 1 and isinstance(args[1], Tensor) and args[1] in self._batches
        if function is torch._pad_packed_sequence and is_packed:
            return self._pad
        if function not in _LAYERS or not (is_packed or _has_dynamic_length(args)):
            return None
        return lambda *args: (self._run_packed if is_packed else _run)(function.__name__, *args)

    @contextlib.contextmanager
    def unchecked_layers(self) -> Iterator[None]:
        """Skips a layer's own check of a packed sequence, which would fix the batch size.

        The importer makes that check instead.
        """
        check = torch.nn.RNNBase.check_forward_args

        def check_unless_packed(layer: Any, x: Tensor, hidden: Any, batch_sizes: Any) -> None:
            if batch_sizes not in self._batches:
                check(layer, x, hidden, batch_sizes)

        with mock.patch.object(torch.nn.RNNBase, "check_forward_args", check_unless_packed):
            yield

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        torch._check(lengths.shape[0] == x.shape[1])
        are_valid = (lengths > 0).all() & (lengths.cummin(0).values == lengths).all()
        torch._assert_async(are_valid, "expected positive lengths, sorted with the longest first")
        longest: Any = lengths[0].item()
        torch._check(longest >= 1)
        torch._check(longest <= x.shape[0])
        taken = torch.arange(longest, device=lengths.device)[:, None] < lengths
        batch_sizes = taken.sum(1)
        self._batches[batch_sizes] = x.shape[1]
        return x.narrow(0, 0, longest)[taken.to(x.device)], batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        batch = self._batches[batch_sizes]
        extra = [0, 0] * data.ndim + [0, length - batch_sizes.shape[0]]
        x = torch.constant_pad_nd(_padded(data, batch_sizes, batch, padding), extra, padding)
        return x.transpose(0, 1) if batch_first else x, _steps_taken(batch_sizes, batch).sum(0)

    def _run_packed(self, kind: str, data: Tensor, sizes: Tensor, hx: Any, *rest: Any) -> Any:
        batch = self._batches[sizes]
        output, *states = _layers(kind, _padded(data, sizes, batch, 0), sizes, _listed(hx), *rest)
        rows = output[_steps_taken(sizes, batch).to(output.device)]
        torch._check(rows.shape[0] == data.shape[0])
        return rows, *states


def _has_dynamic_length(args: tuple[Any, ...]) -> bool:
    x, batch_first = args[0], args[-1]
    return x.ndim == 3 and isinstance(x.shape[1 if batch_first else 0], torch.SymInt)


def _run(kind: str, x: Tensor, hx: Any, *rest: Any) -> Any:
    *settings, batch_first = rest
    axis = 1 if batch_first else 0
    output, *states = _layers(kind, x.transpose(0, axis), None, _listed(hx), *settings)
    return output.transpose(0, axis), *states


def _listed(states: Any) -> list[Tensor]:
    return [states] if isinstance(states, Tensor) else list(states)
