"""Makes a module that torch.export accepts out of one of Dynamo's graphs."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from flambeau import _export
from flambeau._dynamo import aliases


class Arguments:
    """Sorts the arguments of a graph into inputs, sizes of those inputs, and constants."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        self._count = len(nodes)
        self._constants = [i for i, node in enumerate(nodes) if _is_float(node)]
        self._boxed = {i for i in self._constants if isinstance(examples[i], torch.Tensor)}
        axes = {
            str(size): (i, axis)
            for i, x in enumerate(examples)
            if isinstance(x, torch.Tensor)
            for axis, size in enumerate(x.shape)
        }
        self._sizes = {
            i: axes[str(x)]
            for i, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and str(x) in axes
        }
        self._inputs = [i for i in range(len(nodes)) if i not in {*self._constants, *self._sizes}]
        self.dynamic_shapes = tuple(_dynamic_shape(examples[i]) for i in self._inputs)
        self.are_weights = [_is_weight(nodes[i]) for i in self._inputs]

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        constants = [args[i].item() if i in self._boxed else args[i] for i in self._constants]
        return [args[i] for i in self._inputs], constants

    def join(self, inputs: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        args = dict(zip(self._inputs, inputs, strict=True))
        for i, value in zip(self._constants, constants, strict=True):
            args[i] = SimpleNamespace(item=lambda x=value: x) if i in self._boxed else value
        args.update({i: args[tensor].shape[axis] for i, (tensor, axis) in self._sizes.items()})
        return [args[i] for i in range(self._count)]


def _is_float(node: torch.fx.Node) -> bool:
    """Dynamo hands over a float that has changed as a tensor, whose item the graph takes."""
    if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
        return all(user.target == "item" for user in node.users)
    return isinstance(node.meta["example_value"], float | torch.SymFloat)


def _is_weight(node: torch.fx.Node) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) or isinstance(node.meta["example_value"], torch.nn.Parameter)


def _dynamic_shape(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return [Dim.STATIC if isinstance(size, int) else Dim.AUTO for size in example.shape]
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


class _Wrapper(torch.nn.Module):
    def __init__(self, graph: torch.fx.GraphModule, arguments: Arguments, constants: list[Any]):
        super().__init__()
        self.graph, self.arguments, self.constants = graph, arguments, constants
        self.autocasts = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }

    def forward(self, *inputs: Any) -> Any:
        args = self.arguments.join(inputs, self.constants)
        if not self.autocasts:
            return aliases.describe(self.graph(*args), inputs)
        # An export only records an autocast that begins inside it.
        with torch.autocast(*self.autocasts.popitem()):
            return self.forward(*inputs)


def export(
    graph: torch.fx.GraphModule, arguments: Arguments, inputs: list[Any], constants: list[Any]
) -> ExportedProgram:
    wrapper = _Wrapper(graph, arguments, constants)
    examples = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
    shapes = (arguments.dynamic_shapes,) if inputs else None
    with torch.no_grad(), torch._C._DisableAutocast():
        return _export.exported(wrapper, examples, None, shapes)
