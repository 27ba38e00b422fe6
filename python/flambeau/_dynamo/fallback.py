"""Cuts a graph that cannot be compiled into pieces that can, and pieces that PyTorch runs."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from flambeau import _export
from flambeau._dynamo import wrapper
from flambeau._errors import UnsupportedError

Runner = Callable[..., Sequence[Any]]
_TAG = "flambeau_node"


class WithFallback:
    """Runs a graph compiled whole, and splits it into pieces if that turns out to fail."""

    def __init__(
        self,
        graph: fx.GraphModule,
        compiler: Callable[[fx.GraphModule], Runner],
        left_out: set[str] | None = None,
    ) -> None:
        """The pieces of a graph share its `left_out` set, so that there is only one warning."""
        self._graph, self._compiler, self._whole = graph, compiler, compiler(graph)
        self._pieces: _Pieces | None = None
        self._is_piece = left_out is not None
        self._left_out = set[str]() if left_out is None else left_out

    def __call__(self, *args: Any) -> Sequence[Any]:
        known = len(self._left_out)
        results = self._run(args)
        if len(self._left_out) > known and not self._is_piece:
            names = ", ".join(sorted(self._left_out))
            warnings.warn(
                f"Flambeau cannot compile these, so PyTorch runs them: {names}", stacklevel=2
            )
        return results

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        if self._pieces is None:
            try:
                return self._whole(*args)
            except UnsupportedError:  # Nothing has run yet.
                if torch.is_grad_enabled() and wrapper.is_differentiable(self._graph):
                    raise
            self._pieces = _Pieces(
                self._graph, args, lambda piece: WithFallback(piece, self._compiler, self._left_out)
            )
            self._left_out |= self._pieces.operators
        return self._pieces(*args)


class _Pieces:
    """Runs the pieces of a graph in order.

    Nodes whose operators have no converter are left to PyTorch. If the graph failed for another
    reason, it is halved, and a half that also fails is split again, down to one node.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        args: Sequence[Any],
        compiler: Callable[[fx.GraphModule], Runner],
    ) -> None:
        self._graph = graph.graph
        groups = _groups(graph.graph)
        culprits = _without_converters(graph, args)
        working = [group for group in groups if not _switches_mode(group[0])]
        if not working:
            raise UnsupportedError("the graph cannot be compiled, and has no operator to leave out")
        if len(working) == 1 and not culprits:
            node = working[0][0]
            culprits = {node.name: {getattr(node.target, "__name__", str(node.target))}}
        self.operators = set().union(*culprits.values())
        later = {group[0] for group in working[len(working) // 2 :] if not culprits}

        def place(group: list[fx.Node]) -> tuple[bool, bool]:
            return group[0].name in culprits or _switches_mode(group[0]), group[0] in later

        self._steps: list[tuple[Runner, list[fx.Node], list[fx.Node]]] = []
        for (is_eager, _), run in itertools.groupby(groups, place):
            piece, inputs, outputs = _outline(graph, [node for group in run for node in group])
            self._steps.append((piece if is_eager else compiler(piece), inputs, outputs))

    def __call__(self, *args: Any) -> list[Any]:
        values = dict(zip(self._graph.find_nodes(op="placeholder"), args, strict=True))
        for run, inputs, outputs in self._steps:
            values.update(zip(outputs, run(*(values[node] for node in inputs)), strict=True))
        results: Any = fx.map_arg(self._graph.output_node().args[0], values.__getitem__)
        return list(results)


def _groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """Groups each operator's node with the `getitem` nodes that unpack its result."""
    groups: list[list[fx.Node]] = []
    for node in (x for x in graph.nodes if x.op.startswith("call_")):
        source = node.args[0] if node.target is operator.getitem else None
        is_part = isinstance(source, fx.Node) and isinstance(
            source.meta.get("example_value"), tuple | list
        )
        if is_part and source in groups[-1]:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def _switches_mode(node: fx.Node) -> bool:
    """Whether it switches autocast or grad mode. A compiled piece follows its caller's mode."""
    name = getattr(node.target, "__name__", "")
    return name.startswith(("_enter_", "_exit_")) or node.target is torch._C._set_grad_enabled


def _without_converters(graph: fx.GraphModule, args: Sequence[Any]) -> dict[str, set[str]]:
    """Maps the name of each node that needs operators with no converter to those operators."""
    for node in graph.graph.nodes:
        node.meta["custom"] = {**node.meta.get("custom", {}), _TAG: node.name}
    arguments = wrapper.Arguments(graph)
    try:
        program, parsed = _export.decompose(
            wrapper.export(graph, arguments, *arguments.split(args))
        )
    except UnsupportedError:
        return {}
    missing, names = parsed.missing_operators(), {node.name for node in graph.graph.nodes}
    found: dict[str, set[str]] = {}
    for module in (x for x in program.graph_module.modules() if isinstance(x, fx.GraphModule)):
        for node in module.graph.nodes:
            name = node.meta.get("custom", {}).get(_TAG)
            if name in names and str(node.target) in missing:
                found.setdefault(name, set()).add(str(node.target))
    return found


def _outline(
    whole: fx.GraphModule, nodes: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """Extracts the nodes as a graph. Also returns its inputs and outputs, as nodes of `whole`."""
    graph, inside = fx.Graph(), set(nodes)
    outside = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs = [x for x in outside if x.op != "get_attr"]
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for node, placeholder in copies.items():
        placeholder.meta.update(node.meta)
    for node in [x for x in outside if x.op == "get_attr"] + nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(whole, graph), inputs, outputs
