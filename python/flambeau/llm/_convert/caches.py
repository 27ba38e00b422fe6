"""The cache as a model's methods see it while they are exported: custom operators, and what each
becomes. reference_cache.py has the same functions in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from flambeau import _compiler, nn
from flambeau._objects import traced
from flambeau.nn._expr import native_expr
from flambeau.nn._trace import builder_for

_library = torch.library.Library("flambeau", "FRAGMENT")


class Group(NamedTuple):
    """What the layers of one cache group have in common. See src/runtime/kv_cache/paged_cache.h."""

    kv_heads: int = 0
    head_dim: int = 0
    window: int = 0
    dtype: str = "float32"
    state_elements: int = 0


def _declare(schema: str, shape: int | Callable[..., Any]) -> None:
    """Declares an operator that only Flambeau runs. Its result is like the argument `shape`, or
    else has the dtype of its second argument, and the shape that this function gives."""

    def fake(*args: Any) -> Any:
        if isinstance(shape, int):
            return args[shape].new_empty(args[shape].shape)
        return args[1].new_empty(shape(*args))

    torch.library.register_fake(f"flambeau::{_library.define(schema)}", fake, lib=_library)


# The others take the positions so that they depend on `begin`, even if nothing else does.
_declare(
    "begin(Tensor ids, Tensor sequences, Tensor counts, Tensor? sources, Tensor cache) -> Tensor", 0
)
_declare(
    "attend(Tensor positions, Tensor query, Tensor? key, Tensor? value, Tensor? bias, "
    "Tensor? sinks, Tensor? ahead, int layer, float scale, int window, bool chunked, "
    "float softcap) -> Tensor",
    1,
)
_declare(
    "products(Tensor positions, Tensor query, Tensor key, Tensor span, int layer) -> Tensor",
    lambda _, query, _key, span, _layer: (*query.shape[:2], span.shape[0]),
)
_declare(
    "top_k(Tensor scores, Tensor lengths, int count) -> Tensor",
    lambda scores, _lengths, count: (scores.shape[0], count),
)
_declare(
    "history(Tensor positions, Tensor x, int layer, int count) -> Tensor",
    lambda _, x, _layer, count: (x.shape[0], count + 1, x.shape[1]),
)
_declare(
    "recur(Tensor positions, Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? beta, "
    "int layer) -> Tensor",
    3,
)
_declare(
    "attend_to_source(Tensor query, Tensor key, Tensor value, int layer, float scale, "
    "float softcap) -> Tensor",
    0,
)
_declare(
    "store_source(Tensor[] keys, Tensor[] values, Tensor sequences, Tensor cache) -> Tensor", 2
)


class Lowering:
    """Lowers those operators, for one method."""

    def __init__(self, groups: Mapping[Group, list[int]]) -> None:
        self._groups = {layer: i for i, layers in enumerate(groups.values()) for layer in layers}
        self._dtypes = {layer: group.dtype for group, layers in groups.items() for layer in layers}
        self._state_tables: dict[int, list[_compiler.Tensor]] = {}

    def operators(self) -> dict[str, Any]:
        names = (
            "begin",
            "attend",
            "products",
            "top_k",
            "history",
            "recur",
            "attend_to_source",
            "store_source",
        )
        return {f"flambeau::{name}": getattr(self, name) for name in names}

    def begin(self, ids: Any, sequences: Any, counts: Any, sources: Any, cache: Any) -> nn.Tensor:
        pages = traced(nn.PagedCache, cache._native)
        self._step = nn.CacheStep(
            pages,
            sequences,
            counts,
            ids.shape[0],
            self._dtypes,
            sources=sources,
            groups=self._groups,
        )
        return self._step.positions

    def attend(self, _positions: Any, *operands: Any) -> nn.Tensor:
        query, key, value, bias, sinks, ahead, layer, scale, window, chunked, softcap = operands
        return self._step.attention(
            layer,
            query,
            key,
            value,
            scale=scale,
            window=window,
            chunked=chunked,
            softcap=softcap,
            bias=bias,
            sinks=sinks,
            ahead=ahead,
        )

    def products(self, _positions: Any, query: Any, key: Any, span: Any, layer: int) -> nn.Tensor:
        step, key = self._step, key.unsqueeze(1)
        step.append(layer, key, key)
        operands = [query._native, step._pools[layer], *step._tables_of(layer)]
        length = native_expr(span.shape[0])
        return nn.Tensor(step._step.products(builder_for("products"), operands, length))

    @staticmethod
    def top_k(scores: Any, lengths: Any, count: int) -> nn.Tensor:
        """Breaks ties as PyTorch would in rows of these lengths."""
        padding = (scores.shape[1] - lengths).unsqueeze(1)
        return nn.Tensor(
            _compiler.CacheStep.top_k(builder_for("top_k"), scores._native, padding._native, count)
        )

    def history(self, _positions: Any, x: Any, layer: int, count: int) -> nn.Tensor:
        return nn.Tensor(self._step._step.history(*self._states_of(layer), x._native, count))

    def recur(self, _positions: Any, *given: Any) -> nn.Tensor:
        operands = [x._native for x in given[:-1] if x is not None]
        return nn.Tensor(self._step._step.recur(*self._states_of(given[-1]), operands))

    def _states_of(self, layer: int) -> tuple[_compiler.Builder, int, list[_compiler.Tensor]]:
        builder, group = builder_for("recurrence"), self._groups[layer]
        if group not in self._state_tables:
            self._state_tables[group] = self._step._step.state_tables(builder, group)
        return builder, layer, self._state_tables[group]

    def attend_to_source(self, query: Any, _key: Any, _value: Any, *settings: Any) -> nn.Tensor:
        """The keys and values in the cache take the place of those given."""
        layer, scale, softcap = settings
        return self._step.cross_attention(layer, query, scale=scale, softcap=softcap)

    def store_source(self, keys: Any, values: Any, sequences: Any, cache: Any) -> Any:
        counts = sequences * 0 + keys[0].shape[0]
        self.begin(keys[0], sequences, counts, None, cache)
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            self._step.append(layer, *pair)
        return counts
