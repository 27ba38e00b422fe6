"""Weights that are tensor subclasses, as torchao's are, become the plain tensors inside them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputSpec, TensorArgument
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from flambeau import _rewrite
from flambeau._errors import UnsupportedError


def is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


def unwrap_weights(program: ExportedProgram) -> ExportedProgram:
    """The inner tensor `scale` of `layer.weight` becomes the weight `layer.weight.scale`."""
    state, constants = dict(program.state_dict), dict(program.constants)
    if not any(map(is_traceable_wrapper_subclass, [*state.values(), *constants.values()])):
        return program
    module = _rewrite.copy_of(program.graph_module)

    def unwrapped(spec: InputSpec, node: fx.Node) -> list[InputSpec]:
        table: dict[Any, Any] = state if spec.target in state else constants
        if not is_traceable_wrapper_subclass(table.get(spec.target)):
            return [spec]
        weight, specs = table.pop(spec.target), []
        names = weight.__tensor_flatten__()[0]
        for name, inner in zip(names, _split(module, node, names), strict=True):
            tensor, target = getattr(weight, name), f"{spec.target}.{name}"
            is_parameter = spec.kind.name == "PARAMETER"
            table[target] = torch.nn.Parameter(tensor, False) if is_parameter else tensor
            part = dataclasses.replace(spec, arg=TensorArgument(inner.name), target=target)
            specs += unwrapped(part, inner)
        return specs

    signature = program.graph_signature
    inputs = zip(signature.input_specs, module.graph.find_nodes(op="placeholder"), strict=True)
    specs = [part for spec, node in inputs for part in unwrapped(spec, node)]
    signature = ExportGraphSignature(specs, signature.output_specs)
    return _rewrite.with_module(program, module, signature, state_dict=state, constants=constants)


def _split(module: fx.GraphModule, node: fx.Node, names: list[str]) -> list[fx.Node]:
    """Replaces an input with one for each inner tensor, also in the subgraphs that take it."""
    with module.graph.inserting_before(node):
        parts = [module.graph.placeholder(f"{node.name}_{name}") for name in names]
    for name, part in zip(names, parts, strict=True):
        part.meta["val"] = getattr(node.meta["val"], name)
    for user in list(node.users):
        subgraphs = [x for x in user.all_input_nodes if x.op == "get_attr"]
        if str(user.target) == "export.access_subclass_inner_tensor.default":
            user.replace_all_uses_with(parts[names.index(str(user.args[1]))])
            module.graph.erase_node(user)
        elif subgraphs:
            # A subgraph's inputs are the last of the arguments.
            operands = pytree.tree_leaves(user.args)
            position = operands.index(node) - len(operands)
            for subgraph in (getattr(module, str(x.target)) for x in subgraphs):
                _split(subgraph, subgraph.graph.find_nodes(op="placeholder")[position], names)
            user.args = _spliced(user.args, node, parts)
        else:
            raise UnsupportedError(
                f"{user.target} takes the tensor subclass '{node.name}' as a whole; "
                "compile program.run_decompositions({}) instead"
            )
    module.graph.erase_node(node)
    module.recompile()
    return parts


def _spliced(args: Any, node: fx.Node, parts: list[fx.Node]) -> Any:
    if not isinstance(args, tuple | list):
        return args
    items = (parts if x is node else [_spliced(x, node, parts)] for x in args)
    return tuple(x for item in items for x in item)
