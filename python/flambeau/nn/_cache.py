"""Attention over the paged cache."""

from __future__ import annotations

from flambeau import _compiler
from flambeau._errors import InputError
from flambeau._objects import PagedCache
from flambeau.nn._expr import Size, native_expr
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import builder_for


class CacheStep:
    """Adds `counts[i]` tokens to each of `sequences`, which is `tokens` in all, laid end to end.

    The sequences grow when the method returns. If it fails, they stay as they were. `dtype` is the
    cache's.
    """

    def __init__(
        self,
        cache: PagedCache,
        sequences: Tensor,
        counts: Tensor,
        tokens: Size,
        dtype: str = "float32",
    ) -> None:
        if not isinstance(cache, PagedCache) or cache._traced is None:
            raise InputError("the cache must be an argument of the method: spec.Object(PagedCache)")
        operands = cache._traced, sequences._native, counts._native, native_expr(tokens)
        self._step = _compiler.CacheStep(builder_for("cache_step"), *operands)
        self._dtype = dtype

    @property
    def positions(self) -> Tensor:
        """Of each token, in its sequence."""
        return Tensor(self._step.positions)

    def attention(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Stores the keys and values, and attends causally. Call it once for each layer.

        Each tensor is [tokens, heads, width]; neighbouring query heads share a key. A token sees
        `window` tokens, itself included. `softcap` bounds the scores by tanh.
        """
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        operands = [query._native, key._native, value._native]
        settings = scale, window or 0, softcap or 0, self._dtype
        return Tensor(self._step.attend(builder_for("attention"), layer, operands, *settings))
