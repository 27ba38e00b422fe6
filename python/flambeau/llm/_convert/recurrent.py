"""Stand-ins for transformers' causal convolutions, Mamba scans and delta rules.

Each has the signature of the function that it replaces, and gives the same result for a batch of
one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from flambeau.llm._convert.passes import running


def history(x: Tensor, count: int) -> Tensor:
    """Each row of [tokens, width], after the `count` before it: [tokens, count + 1, width]."""
    now = running.get()
    return now.cache.history(now.positions, x, next(now.layers), count) if count else x[:, None]


def _recur(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Any = None) -> Any:
    """See src/graph/ops/recurrence.h."""
    now = running.get()
    return now.cache.recur(now.positions, query, key, value, decay, beta, next(now.layers))


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Any:
    taps = weight.shape[-1]
    windows = history(hidden_states[0].T, (taps - 1) * dilation)
    result = windows[:, 0] * weight[:, 0]
    for tap in range(1, taps):
        result = result + windows[:, tap * dilation] * weight[:, tap]
    result = result if bias is None else result + bias
    return (ACT2FN[activation](result) if activation else result).T[None]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """`g` is the logarithm of the decay, for each head or for each of its rows."""
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    decay = (g[0] if g.ndim == 4 else g[0, ..., None]).exp()[..., None]
    query = query * query.shape[-1] ** -0.5
    return _recur(query[0], key[0], value[0], decay, beta[0])[None], None


def _time_step(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if has_softplus else dt


def _mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Any:
    """All the channels are one head, in which each element of the state has its own decay."""
    x, step = hidden_states[0].T, _time_step(dt[0].T, delta_bias, delta_softplus)
    decay = (A.T * step[:, None, None]).exp()
    result = _recur(C[0].T[:, None], B[0].T[:, None], (x * step)[:, None], decay)[:, 0]
    result = result if D is None else result + x * D
    return (result if z is None else result * functional.silu(z[0].T)).T[None]


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, torch.inf),
    **_: Any,
) -> Any:
    x, step = hidden_states[0], _time_step(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)
    result = _recur(C[0], B[0], x * step[..., None], (A * step).exp()[..., None, None])
    return (result if D is None else result + x * D[:, None])[None]


REPLACEMENTS: dict[str, Any] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
}
