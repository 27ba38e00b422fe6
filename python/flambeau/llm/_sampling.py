"""Picking the next token."""

from __future__ import annotations

import numpy as np

from flambeau._errors import Error, InputError
from flambeau.llm._decoder import Logits


class Sampler:
    """Each prompt has its own, so its tokens do not depend on the others in its batch."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not (temperature >= 0 and 0 < top_p <= 1 and (top_k is None or top_k > 0)):
            raise InputError(
                "expected temperature >= 0, top_k > 0 and 0 < top_p <= 1, "
                f"got {temperature}, {top_k} and {top_p}"
            )
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Logits) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Error("the model gave logits that are not finite")
        if self._temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            # Those below this floor cannot matter even together, and need no sorting.
            total = weights.sum()
            order = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[: weights[order].cumsum().searchsorted(self._top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        edges = weights.cumsum()
        return int(tokens[edges.searchsorted(self._random.random() * edges[-1], side="right")])
