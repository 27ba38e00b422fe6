"""One of Dynamo's graphs, and the builds that serve its calls."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config

from flambeau._build import Settings
from flambeau._dynamo.build import Build
from flambeau._dynamo.fallback import Runner, WithFallback
from flambeau._dynamo.wrapper import Arguments, is_differentiable
from flambeau._errors import InputError, UnsupportedError

_MOST_BUILDS = 16  # For each graph. The oldest is dropped.

_GPU_TARGETS = "cuda", "opencl"


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Runner:
    """`options` may hold `target`, `precision`, `threads`, `quantize`, `freeze` and `fallback`.

    `mode` has no effect.
    """
    chosen = dict(options or {})
    freeze = chosen.pop("freeze", bool(inductor_config.freezing or chosen.get("quantize")))
    fallback = chosen.pop("fallback", False)
    if unknown := chosen.keys() - {"target", "precision", "threads", "quantize"}:
        raise InputError(
            "expected the options target, precision, threads, quantize, freeze or fallback, "
            f"got {sorted(unknown)}"
        )
    for name, value in ("freeze", freeze), ("fallback", fallback):
        if value not in (True, False):
            raise InputError(f"expected {name} to be True or False, got {value!r}")
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs)
    settings = Settings(**{"target": "cuda" if on_gpu else "host", **chosen})
    if settings.quantize and (not freeze or settings.target in _GPU_TARGETS):
        raise InputError(
            "quantize needs frozen weights, and so a CPU target and no freeze=False; "
            "for a GPU, use flambeau.compile"
        )
    make = functools.partial(
        Graph, settings=settings, freeze=freeze, follows_switches="precision" not in chosen
    )
    return WithFallback(graph, make) if fallback else make(graph)


def precision_of_switches(target: str) -> str:
    """PyTorch has one pair of switches for CUDA, and another for CPUs."""
    backends: Any = torch.backends
    switches = {"matmul": backends.mkldnn.matmul, "conv": backends.mkldnn.conv}
    if target in _GPU_TARGETS:
        switches = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv}
    return ",".join(
        f"{kind}={'high' if switch.fp32_precision in ('tf32', 'bf16') else 'highest'}"
        for kind, switch in switches.items()
    )


class Graph:
    """Exported on its first call, since exporting while Dynamo compiles breaks Dynamo's guards."""

    def __init__(
        self, graph: torch.fx.GraphModule, settings: Settings, freeze: bool, follows_switches: bool
    ) -> None:
        self._graph, self._settings, self._follows_switches = graph, settings, follows_switches
        self._freeze = freeze
        self._arguments = Arguments(graph)
        # Each build is paired with its constants and precision. The tuple is replaced, not mutated.
        self._builds: tuple[tuple[object, Build], ...] = ()
        self._lock = threading.Lock()
        self._is_differentiable = is_differentiable(graph)
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._leaves_gradients = bool(switches[-1].args[0]) if switches else None

    def __call__(self, *args: Any) -> list[Any]:
        if self._is_differentiable and torch.is_grad_enabled():
            raise UnsupportedError(
                "the call needs gradients, and Flambeau is for inference; "
                "make it under torch.no_grad()"
            )
        inputs, constants = self._arguments.split(args)
        precision = self._settings.precision
        if self._follows_switches:
            precision = precision_of_switches(self._settings.target)
        results = self._run(inputs, constants, precision)
        if self._leaves_gradients is not None:
            torch.set_grad_enabled(self._leaves_gradients)
        return results

    def _run(self, inputs: list[Any], constants: list[Any], precision: str) -> list[Any]:
        builds, key = self._builds, (repr(constants), precision)
        for build in (build for made_for, build in builds if made_for == key):
            try:
                return build(inputs)
            except InputError as error:
                # A build may accept fewer sizes than Dynamo's guards, so try the next. An error in
                # the data would fail in every build.
                if error._is_on_data:
                    raise
        with self._lock:
            if self._builds is builds:
                return self._run_new_build(inputs, constants, precision)
        return self._run(inputs, constants, precision)  # Another thread has added a build.

    def _run_new_build(self, inputs: list[Any], constants: list[Any], precision: str) -> list[Any]:
        settings = dataclasses.replace(self._settings, precision=precision)
        build = Build(self._graph, self._arguments, inputs, constants, settings, self._freeze)
        before = self._builds
        self._builds = (((repr(constants), precision), build), *before[: _MOST_BUILDS - 1])
        try:
            return build(inputs)
        except InputError as error:  # The call itself is wrong.
            if not error._is_on_data:
                self._builds = before
            raise
