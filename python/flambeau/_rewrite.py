"""Changes to an exported graph, a node at a time.

PyTorch's `run_decompositions` would trace the whole program again. That turns its writes into
copies and drops its autocasts, and so loses what depends on strides and on shared memory.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from flambeau import _compiler
from flambeau._errors import UnsupportedError

aten = torch.ops.aten
# PyTorch traces with state that all threads share. This is the lock that Dynamo holds for that.
tracing_lock = compile_lock


def decompose(program: ExportedProgram, operators: Collection[str]) -> ExportedProgram:
    """Replaces each of `operators` that PyTorch can decompose into supported ones."""
    module = copy_of(program.graph_module)
    if not _decompose_in(module, operators):
        return program
    return with_module(program, module, program.graph_signature)


def spell_out_flex_attention(program: ExportedProgram) -> ExportedProgram:
    """PyTorch cannot serialise flex_attention, so it becomes two matmuls around a softmax."""
    if not any(_flex_attentions(program.graph_module)):
        return program
    module = copy_of(program.graph_module)
    _spell_out_mask_indexing(module)
    for owner, node in list(_flex_attentions(module)):
        try:
            traced = _trace_node(node, _flex_attention, owner)
        except Exception as error:
            raise UnsupportedError(f"PyTorch cannot trace a flex_attention: {error}") from error
        subgraphs = [x for x in node.all_input_nodes if x.op == "get_attr"]
        _replace(node, traced, aten.clone)
        for subgraph in (x for x in subgraphs if not x.users):
            owner.graph.erase_node(subgraph)
        owner.delete_all_unused_submodules()
        owner.recompile()
    return with_module(program, module, program.graph_signature)


def _spell_out_mask_indexing(module: fx.GraphModule) -> None:
    """`create_block_mask` records the indexing in a mask's function as a call into Python."""
    for node in list(module.graph.nodes):
        if str(node.target) == "flat_apply" and str(node.args[2]).endswith(".ModIndex"):
            specs, (x, *indices) = node.args[:2], node.args[3:]
            node.target, node.args = aten.index.Tensor, (x, indices)
            for spec in (each for each in specs if not each.users):
                module.graph.erase_node(spec)


def _flex_attention(query: Any, key: Any, value: Any, *rest: Any) -> tuple[Any, Any, Any]:
    """The result, and each query's log-sum-exp and highest score in base 2."""
    modify, block_mask, scale, _, of_modify, of_mask = rest

    def score(plain: Any, *position: Any) -> Any:
        is_allowed = block_mask[-1](*position, *of_mask)
        return modify(plain, *position, *of_modify).masked_fill(~is_allowed, -math.inf)

    for axis in reversed(range(4)):
        score = torch.vmap(score, (0, *(0 if i == axis else None for i in range(4))))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    with TransformGetItemToIndex():
        scores = score(scores, *(torch.arange(n, device=query.device) for n in scores.shape))
    result = aten._safe_softmax(scores, -1).to(query.dtype) @ value
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _flex_attentions(module: fx.GraphModule) -> Iterator[tuple[fx.GraphModule, fx.Node]]:
    target = torch.ops.higher_order.flex_attention
    for owner in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in owner.graph.find_nodes(op="call_function", target=target):
            yield owner, node


def guard_merged_inputs(program: ExportedProgram) -> ExportedProgram:
    """Asserts that inputs are equal if the export merged them for sharing an example tensor."""
    if not _merged_inputs(program, program.graph):
        return program
    module = copy_of(program.graph_module)
    with module.graph.inserting_before(
        next(x for x in module.graph.nodes if x.op != "placeholder")
    ):
        for pair in _merged_inputs(program, module.graph):
            message = (
                f"expected '{pair[0].name}' and '{pair[1].name}' to be equal, since one tensor "
                "was the example for both; export with two tensors"
            )
            with pair[0].meta["val"].fake_mode:
                examples = [x.meta["val"].detach() for x in pair]
            traced = _trace(functools.partial(_assert_equal, message), examples)
            _inline(traced, module.graph, pair, {"nn_module_stack": {}})
    return with_module(program, module, program.graph_signature)


def _merged_inputs(program: ExportedProgram, graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Pairs each input that the export merged away with the input that replaced it."""
    if not program.example_inputs:
        return []
    inputs = inputs_of_kind("USER_INPUT", program.graph_signature, graph)
    pairs = list(zip(pytree.tree_leaves(program.example_inputs), inputs, strict=False))
    last = {id(x): node for x, node in pairs if isinstance(x, torch.Tensor)}
    return [
        (node, last[id(x)])
        for x, node in pairs
        if last.get(id(x), node) is not node and not node.users and last[id(x)].users
    ]


def _assert_equal(message: str, a: torch.Tensor, b: torch.Tensor) -> None:
    aten._assert_async.msg(((a == b) | (a.isnan() & b.isnan())).all(), message)


def inputs_of_kind(kind: str, signature: ExportGraphSignature, graph: fx.Graph) -> list[fx.Node]:
    inputs = zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    return [node for spec, node in inputs if spec.kind.name == kind]


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """The copy's nodes keep their names, which the program's signature refers to."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_of(child))
    return copy


def with_module(
    program: ExportedProgram,
    module: fx.GraphModule,
    signature: ExportGraphSignature,
    **weights: Any,
) -> ExportedProgram:
    changed = program._update(module, signature, **weights)
    changed._guards_code = list(dict.fromkeys([*program._guards_code, *changed._guards_code]))
    return changed


def _decompose_in(module: fx.GraphModule, operators: Collection[str]) -> bool:
    """Says whether anything changed."""
    changed = False
    for node in list(module.graph.nodes):
        if node.op == "call_function" and str(node.target) in operators:
            changed |= _decompose_node(node)
        elif node.op == "get_attr":
            with _autocast_around(node):
                changed |= _decompose_in(getattr(module, node.target), operators)
    module.recompile()
    return changed


def _autocast_around(subgraph: fx.Node) -> contextlib.AbstractContextManager[Any]:
    for user in subgraph.users:
        if user.target is torch.ops.higher_order.wrap_with_autocast:
            device, dtype, enabled, *_ = list[Any](user.args)
            return torch.autocast(device, dtype, enabled, cache_enabled=False)
    return contextlib.nullcontext()


def _decompose_node(node: fx.Node) -> bool:
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    try:
        traced = _trace_node(node, op)
    except Exception:  # The importer then names the operator, which is of more use.
        return False
    targets = [x.target for x in traced.graph.nodes if isinstance(x.target, torch._ops.OpOverload)]
    needs_weights = bool(traced.graph.find_nodes(op="get_attr"))
    if needs_weights or not all(_compiler.is_supported(str(target)) for target in targets):
        return False

    # A decomposition may return its operand itself where the operator returns a copy.
    is_view = any(x.alias_info for x in op._schema.returns)
    _replace(node, traced, aten.alias if is_view else aten.clone)
    return True


def _operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if x.op != "get_attr"]


def _trace_node(node: fx.Node, function: Any, owner: object = None) -> fx.GraphModule:
    """Traces `function` with the node's arguments. Its subgraphs are attributes of `owner`."""
    inputs = _operands(node)

    def call(*values: Any) -> Any:
        def value_of(x: fx.Node) -> Any:
            return values[inputs.index(x)] if x in inputs else getattr(owner, str(x.target))

        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        return function(*args, **kwargs)

    return _trace(call, [x.meta["val"] for x in inputs], node.meta["val"])


def _replace(node: fx.Node, traced: fx.GraphModule, finish: Any) -> None:
    """Each result goes through the operator `finish`, and keeps its name."""
    with node.graph.inserting_before(node):
        result = _inline(traced, node.graph, _operands(node), node.meta)
    is_single = isinstance(result, fx.Node)
    for old in [node] if is_single else list(node.users):
        old.args, old.kwargs = (result if is_single else result[old.args[1]],), {}
        old.target = finish.default
    if not is_single:
        node.graph.erase_node(node)


def _trace(function: Callable[..., Any], examples: list[Any], result: Any = None) -> fx.GraphModule:
    mode: Any = detect_fake_mode([examples, result])
    sizes = mode.shape_env
    guards_before = len(sizes.guards) if sizes else 0
    with tracing_lock, mode, enable_python_dispatcher(), torch.no_grad():
        traced: fx.GraphModule = make_fx(function, _decompositions())(*examples)
    for guard in sizes.guards[guards_before:] if sizes else []:
        # A program that was loaded from a file no longer knows which input has each size.
        if not guard.expr.free_symbols <= sizes.var_to_sources.keys():
            raise ValueError(f"the program cannot check that {guard.expr}")
    return traced


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    known = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
    return {
        op: rule
        for op, rule in known.items()
        if str(op).startswith("aten.") and not _compiler.is_supported(str(op))
    }


def _inline(
    traced: fx.GraphModule, graph: fx.Graph, inputs: Sequence[fx.Node], origin: dict[str, Any]
) -> Any:
    """Copies the nodes to `graph`'s insertion point, with `origin`'s source line and module."""
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    source: dict[str, Any] = {
        key: origin[key] for key in ("stack_trace", "nn_module_stack") if key in origin
    }
    for node in traced.graph.nodes:
        if node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.update(source)
    return fx.map_arg(traced.graph.output_node().args[0], copies.__getitem__)
