"""Attention over the paged cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flambeau import _compiler
from flambeau._errors import InputError
from flambeau._objects import PagedCache
from flambeau.nn._expr import Size, native_expr
from flambeau.nn._tensor import Tensor
from flambeau.nn._trace import builder_for


class CacheStep:
    """Adds `counts[i]` tokens to `sequences[i]`. The `tokens` new tokens are concatenated.

    The sequences grow when the method returns. If it fails, they stay as they were. `dtype` is the
    cache's, or maps each layer to its own. For cross-attention, `sources[i]` is the cached sequence
    that `sequences[i]` attends to. `groups` maps each layer to its group, if the cache has several.
    """

    def __init__(
        self,
        cache: PagedCache,
        sequences: Tensor,
        counts: Tensor,
        tokens: Size,
        dtype: str | Mapping[int, str] = "float32",
        *,
        sources: Tensor | None = None,
        groups: Mapping[int, int] | None = None,
    ) -> None:
        if not isinstance(cache, PagedCache) or cache._traced is None:
            raise InputError("the cache must be an argument of the method: spec.Object(PagedCache)")
        operands = cache._traced, sequences._native, counts._native, native_expr(tokens)
        builder = builder_for("cache_step")
        self._step = _compiler.CacheStep(builder, *operands)
        self._dtype, self._groups = dtype, groups or {}
        self._tables: dict[int, list[_compiler.Tensor]] = {}
        self._pools: dict[int, _compiler.Tensor] = {}
        self._sources = (
            None if sources is None else self._step.tables_of_sources(builder, sources._native)
        )

    @property
    def positions(self) -> Tensor:
        """Each new token's position in its sequence."""
        return Tensor(self._step.positions)

    def attention(
        self,
        layer: int,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        chunked: bool = False,
        softcap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """Stores the keys and values, and attends causally. Store each layer's once.

        Each tensor is [tokens, heads, head_dim]; with GQA, adjacent query heads share a KV head.
        Without keys and values, it attends to those that the layer already has. A token attends to
        `window` tokens, itself included; if `chunked`, to those in its own chunk of that length.
        `softcap` bounds the scores by tanh. `bias`, of shape [heads, distances] or [tokens, heads
        or 1, distances], is a relative position bias, whose last entry serves all greater
        distances. `sinks`, of shape [heads], are attention sinks: one extra score for each head,
        with a value of zero. `ahead`, int64 of shape [tokens], lets each token also see so many
        later ones of this step, as within an image.
        """
        if key is not None and value is not None:
            self._append(layer, key, value, window or 0)
        elif key is not None or value is not None or layer not in self._pools:
            raise InputError(f"the first attention of layer {layer} needs both keys and values")
        extras = [x._native for x in (bias, sinks) if x is not None]
        rest = [self._pools[layer], *self._tables_of(layer), *extras]
        flags = True, bias is not None, sinks is not None, chunked
        return self._attend(query, rest, scale, window or 0, softcap or 0, *flags, ahead=ahead)

    def append(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Stores keys and values without attending, to fill a source for cross-attention."""
        self._append(layer, key, value, 0)

    def cross_attention(
        self, layer: int, query: Tensor, *, scale: float | None = None, softcap: float | None = None
    ) -> Tensor:
        """Each token attends to all of its sequence's source. Call it after `attention`."""
        if self._sources is None or layer not in self._pools:
            raise InputError(
                "cross-attention needs `sources`, and comes after its layer's attention"
            )
        rest = [self._pools[layer], *self._sources]
        return self._attend(query, rest, scale, 0, softcap or 0, False, False, False, False)

    def _tables_of(self, layer: int) -> list[_compiler.Tensor]:
        group = self._groups.get(layer, 0)
        if group not in self._tables:
            self._tables[group] = self._step.own_tables(builder_for("attention"), group)
        return self._tables[group]

    def _append(self, layer: int, key: Tensor, value: Tensor, window: int) -> None:
        dtype = self._dtype if isinstance(self._dtype, str) else self._dtype[layer]
        operands = layer, self._tables_of(layer), key._native, value._native, window, dtype
        self._pools[layer] = self._step.append(builder_for("attention"), *operands)

    def _attend(
        self,
        query: Tensor,
        rest: list[_compiler.Tensor],
        scale: float | None,
        *fields: Any,
        ahead: Tensor | None = None,
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        operands = [query._native, *rest], [] if ahead is None else [ahead._native]
        return Tensor(self._step.attend(builder_for("attention"), *operands, scale, *fields))
