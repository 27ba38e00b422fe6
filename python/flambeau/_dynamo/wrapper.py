"""Makes a module that torch.export accepts out of one of Dynamo's graphs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as _is_subclass

from flambeau import _export
from flambeau._dynamo import aliases

# Operators that accept a float whose value is known only at run time.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "neg")
_POINTWISE = ("div", "iadd", "isub", "imul", "itruediv", "lt", "le", "gt", "ge", "clamp")


class Arguments:
    """Sorts the arguments of a graph into inputs, sizes of those inputs, and constants."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        # Where Inductor's freezing is on, Dynamo makes weights attributes instead of arguments.
        self._attributes = {
            node: value
            for node in graph.graph.find_nodes(op="get_attr")
            if isinstance(value := operator.attrgetter(node.target)(graph), torch.Tensor)
        }
        nodes = self._nodes = [*graph.graph.find_nodes(op="placeholder"), *self._attributes]
        examples = [self._attributes.get(node, node.meta.get("example_value")) for node in nodes]
        self._constants = [i for i, node in enumerate(nodes) if _is_constant(node)]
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
        others = {*self._constants, *self._sizes}
        self._inputs = [i for i in range(len(nodes)) if i not in others]
        self._integers = [i for i in self._inputs if isinstance(examples[i], torch.SymInt)]
        self._subclasses = {i: examples[i] for i in self._inputs if _is_subclass(examples[i])}
        # A written input must not overlap itself, so an expanded one is passed unexpanded.
        self._expanded = [i for i in self._inputs if _is_expanded_and_written(examples[i])]
        examples = [None if i in self._expanded else x for i, x in enumerate(examples)]
        parts = [(i, x) for i in self._inputs for x in _inner_tensors(examples[i])]
        self.dynamic_shapes = tuple(_dynamic_shape(x) for _, x in parts)
        self.are_weights = [_is_weight(nodes[i]) for i, _ in parts]

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        args = [*args, *self._attributes.values()]
        constants = [args[i].item() if i in self._boxed else args[i] for i in self._constants]
        # An export treats an integer as a size, so a negative one is passed without its sign.
        for i in (i for i in self._integers if args[i] < 0):
            args[i] = -args[i]
            constants.append((i, None))
        for i in self._expanded:
            constants.append((i, tuple(args[i].shape)))
            args[i] = args[i][tuple(slice(None if stride else 1) for stride in args[i].stride())]
        if self._subclasses:
            return [x for i in self._inputs for x in _inner_tensors(args[i])], constants
        return [args[i] for i in self._inputs], constants

    def join(self, inputs: Sequence[Any], constants: Sequence[Any]) -> dict[torch.fx.Node, Any]:
        given = iter(inputs)
        args = {i: _rebuilt(self._subclasses.get(i), given) for i in self._inputs}
        for i, shape in constants[len(self._constants) :]:
            args[i] = -args[i] if shape is None else args[i].expand(shape)
        for i, value in zip(self._constants, constants, strict=False):
            args[i] = SimpleNamespace(item=lambda x=value: x) if i in self._boxed else value
        args.update({i: args[tensor].shape[axis] for i, (tensor, axis) in self._sizes.items()})
        return {node: args[i] for i, node in enumerate(self._nodes)}


def is_differentiable(graph: torch.fx.GraphModule) -> bool:
    """Whether a result needs gradients, if they are enabled."""
    results = graph.graph.output_node().all_input_nodes
    return any(getattr(x.meta.get("example_value"), "requires_grad", False) for x in results)


def _inner_tensors(x: Any) -> list[Any]:
    """A tensor subclass, as torchao's weights are, is passed as the plain tensors inside it."""
    if not _is_subclass(x):
        return [x]
    return [part for name in x.__tensor_flatten__()[0] for part in _inner_tensors(getattr(x, name))]


def _rebuilt(example: Any, parts: Iterator[Any]) -> Any:
    if not _is_subclass(example):
        return next(parts)
    names, context = example.__tensor_flatten__()
    inner = {name: _rebuilt(getattr(example, name), parts) for name in names}
    return type(example).__tensor_unflatten__(inner, context, example.shape, example.stride())


def _is_constant(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that has changed as a tensor, on which the graph calls `item`."""
    if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
        items = [user for user in node.users if user.target == "item"]
        return len(items) == len(node.users) and not all(map(_is_only_an_operand, items))
    return isinstance(node.meta.get("example_value"), float | torch.SymFloat)


def _is_only_an_operand(number: torch.fx.Node) -> bool:
    """Whether no operator needs the float at compile time, as a norm needs its epsilon."""

    def takes_it(user: torch.fx.Node) -> bool:
        name = getattr(user.target, "__name__", str(user.target)).strip("_")
        if isinstance(result := user.meta.get("example_value"), torch.Tensor):
            is_plain = "alpha" not in user.kwargs and not result.is_complex()
            return is_plain and name in _ARITHMETIC + _POINTWISE
        return name in _ARITHMETIC and _is_only_an_operand(user)

    return all(map(takes_it, number.users))


def _is_expanded_and_written(example: Any) -> bool:
    is_written = (
        isinstance(example, torch.Tensor) and not example.is_inference() and example._version
    )
    return bool(is_written) and any(isinstance(x, int) and x == 0 for x in example.stride())


def _is_weight(node: torch.fx.Node) -> bool:
    if node.op == "get_attr":
        return True
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) or isinstance(node.meta["example_value"], torch.nn.Parameter)


def _dynamic_shape(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return [Dim.STATIC if isinstance(size, int) else Dim.AUTO for size in example.shape]
    return Dim.AUTO if isinstance(example, torch.SymInt) else None


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "__name__", "") == "tag_activation_checkpoint":  # Only for training.
            return args[0](*args[1:])
        return super().call_function(target, args, kwargs)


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
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocasts.items():
                # An export only records an autocast that begins inside it.
                stack.enter_context(torch.autocast(device, dtype))
            # A node at a time, so that each keeps the user's source line.
            with torch.fx.traceback.preserve_node_meta():
                interpreter = _Interpreter(self.graph, garbage_collect_values=False)
                results = interpreter.run(initial_env=args)
            return aliases.describe(results, inputs, [*interpreter.env.values()])


def export(
    graph: torch.fx.GraphModule, arguments: Arguments, inputs: list[Any], constants: list[Any]
) -> ExportedProgram:
    wrapper = _Wrapper(graph, arguments, constants)
    examples = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in inputs)
    shapes = (arguments.dynamic_shapes,) if inputs else None
    with torch.no_grad(), torch._C._DisableAutocast():
        return _export.exported(wrapper, examples, None, shapes)
