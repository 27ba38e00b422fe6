"""One export of a graph, compiled with its weights as inputs."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import torch

from flambeau import _compiler, _export, _runtime
from flambeau._build import Settings, options, thread_count
from flambeau._disk_cache import cached_or_built
from flambeau._dynamo import aliases, wrapper
from flambeau._errors import UnsupportedError
from flambeau._model import Model, call_with_capsules
from flambeau._progress import progress

_SAMPLES = 32  # How many bytes of each frozen weight every call samples, to detect writes.


class Build:
    """Weights are read in place, unless they are frozen.

    All instances of a class share a graph, so each set of frozen weights has its own packed copies.
    """

    @progress("compiling")
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        arguments: wrapper.Arguments,
        inputs: list[Any],
        constants: list[Any],
        settings: Settings,
        freeze: bool,
    ) -> None:
        program = wrapper.export(graph, arguments, inputs, constants)
        specs = [s for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
        positions = {spec.arg.name: i for i, spec in enumerate(specs)}
        given = {name: inputs[i] for name, i in positions.items() if arguments.are_weights[i]}
        if settings.quantize and any(x.is_inference() for x in given.values()):
            raise UnsupportedError(
                "quantize cannot freeze weights that were made in inference mode; make the module "
                "outside it, or use flambeau.compile"
            )
        weights = {
            name: bool(settings.quantize) and _is_learned(x)
            for name, x in given.items()
            if freeze and _has_version(x)
        }
        module = _export.import_program(program, {}, [])
        # A float that keeps changing would leave an entry on the disk for each value.
        self.model = _compile(module, weights, settings, is_kept=float not in map(type, constants))
        main, prepare = self.model._native.functions
        self._weights = [positions[name] for name in prepare.inputs]
        self._has_work, self._draws = bool(prepare.outputs), main.draws
        pairs = zip(main.inputs, main.written, strict=True)
        self._written = [positions[name] for name, is_written in pairs if is_written]
        self._prepared: dict[tuple[int, ...], tuple[list[Any], list[Any], list[Any]]] = {}

    def __call__(self, inputs: list[Any]) -> list[Any]:
        prepared = self._prepare([inputs[i] for i in self._weights]) if self._has_work else []
        # Seeded from PyTorch's generator, so that torch.manual_seed fixes the random numbers.
        target = (
            self.model.session(int(torch.randint(2**62, (), device="cpu")))
            if self._draws
            else self.model
        )
        signature, results = call_with_capsules(target, "forward", tuple(inputs), prepared)
        torch.autograd.graph.increment_version([inputs[i] for i in self._written])
        return aliases.rebuild(signature.nest(results, as_numpy=False), inputs)

    def _prepare(self, weights: list[torch.Tensor]) -> list[Any]:
        key, stamps, table = tuple(map(id, weights)), list(map(_stamp, weights)), self._prepared
        entry = table.get(key)
        if entry is None or entry[0] != stamps:
            entry = None
            table.pop(key, None)  # So that the old and the new are not in memory together.
            # Use a temporary session, so that its working memory is freed afterwards.
            _, capsules = call_with_capsules(self.model.session(), "prepare", tuple(weights), [])
            watchers = [weakref.ref(x, lambda _: table.pop(key, None)) for x in weights]
            entry = table[key] = stamps, list(map(torch._C._from_dlpack, capsules)), watchers
        return list(map(torch._C._to_dlpack, entry[1]))


def _is_learned(x: torch.Tensor) -> bool:
    """Whether to quantise x. A buffer may be a mask or a table, so it never is quantised."""
    if not (isinstance(x, torch.nn.Parameter) and x.is_floating_point()):
        return False
    return _compiler.looks_learned(x.detach().float().contiguous().numpy())


def _has_version(x: Any) -> bool:
    """Whether x has a version counter, and is one dense block of CPU memory."""
    return (
        isinstance(x, torch.Tensor)
        and x.is_cpu
        and not x.is_inference()
        and x.permute(aliases.outermost_first(x)).is_contiguous()
    )


def _stamp(x: torch.Tensor) -> tuple[int, int, Any]:
    """Detects writes to x. One through `.data` keeps the version, but seldom the whole sample."""
    address, size = x.data_ptr(), x.nbytes
    sample = (ctypes.c_char * size).from_address(address)[:: size // _SAMPLES | 1]
    return address, x._version, sample


def _compile(
    module: _compiler.Module, weights: dict[str, bool], settings: Settings, is_kept: bool
) -> Model:
    def compile_anew() -> Model:
        threads = thread_count(settings.threads)
        native = _compiler.compile_with_late_weights(module, weights, options(settings), threads)
        return Model(native, settings.threads)

    if not is_kept:
        return compile_anew()
    targets, numbers = (
        _runtime.resolve_targets(settings.target),
        (settings.precision, settings.quantize),
    )
    key = "torch.compile", module.fingerprint(), weights, targets, numbers
    return cached_or_built(key, compile_anew, settings.threads)
