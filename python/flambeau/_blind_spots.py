"""Finds the calls for which a module and its export behave differently, to refuse them.

An export follows the one path that its example takes. It assumes that a dynamic size is at least 2,
and does not record tests of layout or identity, or the order of a dict. Where the module may depend
on one of these, it is run in PyTorch on a variant of the example to find out.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from flambeau._rewrite import inputs_of_kind
from flambeau._subclasses import is_plain
from flambeau._tracing import Trace

Call = tuple[tuple[Any, ...], dict[str, Any]]
Variation = Callable[[Call], Iterable[Call]]
Outcome = dict[Any, Any] | None
"""A call's results, and its inputs afterwards, by their paths. None if it raised."""

META_KEY = "flambeau_blind_spots"


def note(program: ExportedProgram, model: torch.nn.Module, example: Call, trace: Trace) -> None:
    """Stores the findings in the program's metadata, in the form that the importer reads."""
    if not all(map(_has_plain_data, pytree.tree_leaves(example))):
        return
    probe = _Probe(program, model, example)
    variations: dict[str, Variation] = {
        "dict_order": _with_dicts_reordered,
        "keyword_order": functools.partial(_with_keywords_reordered, model=model),
        **({"strides": _with_other_layouts} if trace.asks_layout else {}),
    }
    depends_on = [name for name, vary in variations.items() if probe.depends_on(vary)]
    if probe.depends_on_identity(trace):
        depends_on.append("identity")
    if trace.sets_seed:
        depends_on.append("seed")
    guards = list(_guards_on_small_sizes(probe, trace))
    program.graph_module.meta[META_KEY] = {"depends_on": depends_on, "guards": guards}


class _Probe:
    """Runs the module or its export, and leaves the module and the example as they were."""

    def __init__(self, program: ExportedProgram, model: torch.nn.Module, example: Call) -> None:
        self.program, self._model, self._given = program, model, example
        inputs = inputs_of_kind("USER_INPUT", program.graph_signature, program.graph)
        self.inputs = [node.meta.get("val") for node in inputs]

    @property
    def example(self) -> Call:
        return self._usual[0]

    @functools.cached_property
    def _usual(self) -> tuple[Call, Outcome]:
        """The example with the most noise that the module accepts, and the outcome for it."""
        for spread in 16, 2, 1:
            call = _with_noise(self._given, spread)
            if (outcome := self._outcome(self._run_module, call)) is not None:
                break
        return call, outcome

    def depends_on(self, vary: Variation) -> bool:
        """Whether the module gives other results for one of these variants of the example."""
        if not any(vary(self._given)) or (usual := self._usual[1]) is None:
            return False
        outcomes = (self._outcome(self._run_module, call) for call in vary(self.example))
        return any(x is not None and not _are_close(usual, x) for x in outcomes)

    def export_differs(self, call: Call) -> bool:
        runs = self._run_module, self._run_export
        return not _are_close(*(self._outcome(run, call) for run in runs))

    def depends_on_identity(self, trace: Trace) -> bool:
        """Tests by passing the same tensor for all the inputs that share a shape and a dtype."""
        types = [(x.shape, x.dtype) for x in _tensors_in(self._given)]
        if len(set(types)) == len(types) or not trace.tests_identity:
            return False
        firsts: dict[Any, Tensor] = {}
        shared = pytree.tree_map_only(
            Tensor, lambda x: firsts.setdefault((x.shape, x.dtype), x), self.example
        )
        apart = pytree.tree_map_only(Tensor, lambda x: x.detach(), shared)
        return not _are_close(*(self._outcome(self._run_module, x) for x in (shared, apart)))

    def _run_module(self, args: Any, kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def _run_export(self, args: Any, kwargs: Any) -> Any:
        program = self.program
        weights = {**program.state_dict, **program.constants}
        given = iter(pytree.tree_leaves((args, kwargs)))
        specs = program.graph_signature.input_specs
        inputs = [weights[spec.target] if spec.target else next(given) for spec in specs]
        results = torch.fx.Interpreter(program.graph_module).run(
            *inputs, enable_io_processing=False
        )
        return pytree.tree_unflatten(results, program.call_spec.out_spec)

    def _outcome(self, run: Callable[..., Any], call: Call) -> Outcome:
        call = _map_tensors(_copy_with_strides, call)
        devices = {x.device for x in _tensors_in(call) if x.is_cuda}
        with (
            self._restoring(),
            torch.random.fork_rng(devices),
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            try:
                seen = run(*call), call, list(self._model.buffers())
            except Exception:  # The module's own code may raise anything.
                return None
            return {
                pytree.keystr(path): x.clone() if isinstance(x, Tensor) else x
                for path, x in pytree.tree_leaves_with_path(seen)
            }

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        def copied(value: Any) -> Any:
            return (
                copy.copy(value) if isinstance(value, list | set) or type(value) is dict else value
            )

        attributes = {x: dict(vars(x)) for x in self._model.modules()}
        tensors = [
            *self._model.buffers(),
            *_tensors_in(self.program.constants),
            *(self._model.parameters() if self._writes_parameters() else ()),
        ]
        tensors += [x for own in attributes.values() for x in own.values() if isinstance(x, Tensor)]
        contents = [(x, x.detach().clone()) for x in tensors if _has_plain_data(x)]
        for module, own in attributes.items():
            vars(module).update({name: copied(value) for name, value in own.items()})
        try:
            yield
        finally:
            for module, own in attributes.items():
                vars(module).clear()
                vars(module).update(own)
            for x, before in contents:
                if not x.equal(before):
                    with torch.inference_mode():  # Any tensor may be written in this mode.
                        x.data.copy_(before)

    def _writes_parameters(self) -> bool:
        parameters = inputs_of_kind("PARAMETER", self.program.graph_signature, self.program.graph)
        storages = {node.meta["val"].untyped_storage()._cdata for node in parameters}
        return any(
            node.args[0].meta["val"].untyped_storage()._cdata in storages
            for graph in self.program.graph_module.modules()
            for node in getattr(getattr(graph, "graph", None), "nodes", ())
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            and isinstance(node.args[0], torch.fx.Node)
        )


def _has_plain_data(x: Any) -> bool:
    return not isinstance(x, Tensor) or (is_plain(x) and not x.is_meta and not is_fake(x))


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _map_tensors(function: Callable[[Tensor], Tensor], call: Call) -> Call:
    """A tensor that appears twice is mapped once, so the result keeps that aliasing."""
    tensors = {id(x): x for x in _tensors_in(call)}
    results = {key: function(x) for key, x in tensors.items()}
    mapped: Call = pytree.tree_map_only(Tensor, lambda x: results[id(x)], call)
    return mapped


def _copy_with_strides(x: Tensor) -> Tensor:
    size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    memory = x.detach().as_strided([size if x.numel() else 0], [1]).clone()
    return memory.as_strided(x.shape, x.stride())


def _with_noise(example: Call, spread: int) -> Call:
    """Replaces each constant tensor with noise, since zeros or ones would hide differences.

    Integers, which may be indices or lengths, take `spread` different values from 0 or 1 upwards.
    """
    generator, positions = torch.Generator().manual_seed(0), itertools.count(1)

    def noisy(x: Tensor) -> Tensor:
        if not (x.numel() and (x == x.flatten()[0]).all()):
            return x
        if x.is_floating_point() or x.is_complex():
            return torch.empty_like(x).copy_(torch.rand(x.shape, generator=generator, device="cpu"))
        if spread == 1:
            return x
        first, steps = x.flatten()[0].bool(), torch.arange(x.numel(), device=x.device)
        if x.dtype == torch.bool:  # A mask keeps its first position.
            noise = first ^ (steps % (next(positions) + 1) == 1)
        else:
            noise = first + (steps + next(positions)) % spread
        return torch.empty_like(x).copy_(noise.view(x.shape))

    return _map_tensors(noisy, example)


def _are_close(first: Outcome, second: Outcome) -> bool:
    if first is None or second is None:
        return first is second
    return first.keys() == second.keys() and all(_is_close(first[x], second[x]) for x in first)


def _is_close(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return type(x) is type(y) and (x == y or not isinstance(x, int | float | str))
    if (x.shape, x.dtype) != (y.shape, y.dtype) or x.numel() == 0:
        return (x.shape, x.dtype) == (y.shape, y.dtype)
    if not (x.is_floating_point() or x.is_complex()):
        return x.equal(y)
    rounding = 1e-4 if x.itemsize >= 4 else 3e-2
    x, y = (z.to(torch.promote_types(z.dtype, torch.float32)) for z in (x, y))
    return bool(x.allclose(y, 0, rounding * x.abs().nan_to_num(0, 0).max().item(), equal_nan=True))


def _reorderings(items: list[Any]) -> list[list[Any]]:
    return [items[::-1], items[1:] + items[:1]]


def _with_dicts_reordered(example: Call) -> list[Call]:
    def is_dict(x: Any) -> bool:
        return isinstance(x, dict) and type(x).__module__ in ("builtins", "collections")

    def reordered(x: Any, which: int) -> Any:
        if not is_dict(x):
            return x
        changed = copy.copy(x)
        changed.clear()
        changed.update((key, inside(x[key], which)) for key in _reorderings(list(x))[which])
        return changed

    def inside(tree: Any, which: int) -> Any:
        return pytree.tree_map(lambda x: reordered(x, which), tree, is_leaf=is_dict)

    args, kwargs = example
    calls = [(inside(args, n), {key: inside(x, n) for key, x in kwargs.items()}) for n in (0, 1)]
    return [x for x in calls if pytree.tree_structure(x) != pytree.tree_structure(example)]


def _with_keywords_reordered(example: Call, model: torch.nn.Module) -> list[Call]:
    args, kwargs = example
    if len(kwargs.keys() - inspect.signature(model.forward).parameters.keys()) < 2:
        return []
    return [(args, dict(items)) for items in _reorderings(list(kwargs.items()))]


def _with_other_layouts(example: Call) -> Iterator[Call]:
    def with_gaps(x: Tensor) -> Tensor:
        return torch.stack([x, x], -1)[..., 0]

    def channels_last(x: Tensor) -> Tensor:
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 1 else x

    for layout in Tensor.contiguous, with_gaps, channels_last:
        yield pytree.tree_map_only(Tensor, layout, example)


def _guards_on_small_sizes(probe: _Probe, trace: Trace) -> Iterator[str]:
    """Tries each size of 0 or 1 that flips one of the module's comparisons."""
    places = [
        (f"L['flat_args'][{i}]" + (f".size()[{axis}]" if isinstance(x, Tensor) else ""), size)
        for i, x in enumerate(probe.inputs)
        for axis, size in enumerate(x.shape if isinstance(x, Tensor) else [x])
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    ]
    if not places:
        return
    symbols = sorted({x for _, size in places for x in size.node.expr.free_symbols}, key=str)
    shape_env: Any = places[0][1].node.shape_env
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Older versions of torch have only this.
        usual = {symbol: shape_env.size_hint(symbol) for symbol in symbols}
    comparisons = {
        (compare, _expression(left), _expression(right))
        for compare, left, right in trace.comparisons
        if isinstance(right, int | float | torch.SymInt)
    }

    def turns_a_comparison(change: dict[Any, int]) -> bool:
        for compare, *sides in comparisons:
            with contextlib.suppress(TypeError, ZeroDivisionError):  # A size may depend on data.
                then, now = ([_value(x, sizes) for x in sides] for sizes in (usual, usual | change))
                if compare(*then) != compare(*now):
                    return True
        return False

    changes = [{symbol: size} for symbol in symbols for size in (1, 0)]
    changes = list(filter(turns_a_comparison, changes))
    if changes and len(symbols) > 1:  # A second condition may follow the first, after `and`.
        changes.append(dict.fromkeys(symbols, 1))
    for change in changes:
        if probe.export_differs(_resized(probe, usual | change)):
            firsts = [next(x for x in places if s in x[1].node.expr.free_symbols) for s in change]
            yield (
                " or ".join(
                    f"{place} != {_value(x.node.expr, usual | change):.0f}" for place, x in firsts
                )
                + "  # the module takes another branch for this size than its export did; compile"
                " it for this size alone, or use torch.cond"
            )


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _value(expression: Any, sizes: dict[Any, int]) -> float:
    return float(expression.subs(sizes) if hasattr(expression, "subs") else expression)


def _resized(probe: _Probe, sizes: dict[Any, int]) -> Call:
    def resized(x: Any, traced: Any) -> Any:
        if isinstance(traced, torch.SymInt):
            return int(_value(traced.node.expr, sizes))
        if not isinstance(traced, Tensor):
            return x
        ends = [int(_value(_expression(size), sizes)) for size in traced.shape]
        return x[tuple(map(slice, ends))].clone()

    leaves, structure = pytree.tree_flatten(probe.example)
    call: Call = pytree.tree_unflatten(
        itertools.starmap(resized, zip(leaves, probe.inputs, strict=True)), structure
    )
    return call
