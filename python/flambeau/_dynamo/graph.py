"""One of Dynamo's graphs, and the builds that serve its calls."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from flambeau._build import Settings
from flambeau._dynamo.build import Build
from flambeau._dynamo.wrapper import Arguments
from flambeau._errors import InputError, UnsupportedError


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Graph:
    """`options` may hold `target`, `precision` and `threads`. Every `mode` is the same."""
    chosen = dict(options or {})
    if unknown := chosen.keys() - {"target", "precision", "threads"}:
        raise InputError(
            f"expected the options target, precision or threads, got {sorted(unknown)}"
        )
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs)
    settings = Settings(**{"target": "cuda" if on_gpu else "host", **chosen})
    return Graph(graph, settings, follows_switches="precision" not in chosen)


def precision_of_switches() -> str:
    backends: Any = torch.backends
    switches = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv}
    return ",".join(
        f"{kind}={'high' if switch.fp32_precision == 'tf32' else 'highest'}"
        for kind, switch in switches.items()
    )


class Graph:
    """It is exported by its first call: exporting while Dynamo compiles breaks Dynamo's guards."""

    def __init__(self, graph: torch.fx.GraphModule, settings: Settings, follows_switches: bool):
        self._graph, self._settings, self._follows_switches = graph, settings, follows_switches
        self._arguments = Arguments(graph)
        self._builds: dict[object, list[Build]] = {}
        self._lock = threading.Lock()
        results = pytree.tree_leaves(graph.graph.output_node().args)
        examples = [x.meta.get("example_value") for x in results if isinstance(x, torch.fx.Node)]
        self._needs_gradients = any(getattr(x, "requires_grad", False) for x in examples)
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._leaves_gradients = bool(switches[-1].args[0]) if switches else None

    def __call__(self, *args: Any) -> list[Any]:
        if self._needs_gradients and torch.is_grad_enabled():
            raise UnsupportedError(
                "the call needs gradients, and Flambeau is for inference; "
                "make it under torch.no_grad()"
            )
        inputs, constants = self._arguments.split(args)
        precision = precision_of_switches() if self._follows_switches else self._settings.precision
        results = self._run(inputs, constants, precision)
        if self._leaves_gradients is not None:
            torch.set_grad_enabled(self._leaves_gradients)
        return results

    def _run(self, inputs: list[Any], constants: list[Any], precision: str) -> list[Any]:
        builds = self._builds.setdefault((repr(constants), precision), [])
        for build in builds:
            try:
                return build(inputs)
            except InputError:
                continue  # An export may hold under narrower conditions than Dynamo's guards.
        with self._lock:
            settings = dataclasses.replace(self._settings, precision=precision)
            build = Build(self._graph, self._arguments, inputs, constants, settings)
        results = build(inputs)  # If this fails too, the call itself is wrong.
        builds.append(build)
        return results
