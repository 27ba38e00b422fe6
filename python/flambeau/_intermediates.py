"""One call of an exported program, and every tensor that PyTorch computes for it."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from flambeau._errors import InputError


class Call:
    """Neither the arguments nor the program's buffers are written to."""

    def __init__(self, program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]):
        self._program = program
        try:
            flat = program._graph_module_flat_inputs(args, kwargs)
        except Exception as error:  # PyTorch's checks raise errors with no common base.
            raise InputError(f"the arguments do not suit the program: {error}") from error
        self._inputs = list(zip(program.graph_signature.input_specs, flat, strict=True))

    def arrays(self) -> list[torch.Tensor]:
        """Fresh copies of the compiled program's inputs."""
        return [
            torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
            if isinstance(x, int | float)
            else _copy(x)
            for spec, x in self._inputs
            if spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument)
        ]

    def intermediates(self) -> dict[str, torch.Tensor]:
        recorder = _Recorder(self._program.graph_module)
        inputs = [x if spec.kind == InputKind.PARAMETER else _copy(x) for spec, x in self._inputs]
        with torch.no_grad():
            recorder.run(*inputs, enable_io_processing=False)
        return recorder.values


def _copy(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, torch.Tensor) else x


class _Recorder(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[str, torch.Tensor] = {}

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if n.op == "call_function" and isinstance(result, torch.Tensor):
            # A copy, since a later node may write to it.
            copy = result.detach().clone(memory_format=torch.contiguous_format)
            self.values[n.name] = copy.cpu()
        return result
