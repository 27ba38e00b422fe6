"""Everything that talks to torch.export."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from flambeau import _blind_spots, _compiler, _rewrite, _subclasses, _tracing
from flambeau._errors import FormatError, InputError, UnsupportedError
from flambeau._static import describe_context


def exported(
    model: object,
    args: tuple[Any, ...] | None,
    kwargs: dict[str, Any] | None,
    dynamic_shapes: Any,
    *,
    probes: bool = False,
) -> ExportedProgram:
    """With `probes`, the module may also be run, to find the calls that its export gets wrong."""
    if isinstance(model, ExportedProgram):
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise InputError("an ExportedProgram takes no example arguments")
        return model
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"expected a path, an ExportedProgram or an nn.Module, got {type(model).__name__}"
        )
    if args is None and kwargs is None:
        raise InputError("a module needs example arguments: compile(module, (x,))")
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    try:
        # A ShapesCollection is keyed by identity, so resolve it before any tensor is replaced.
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        trace, apart = _tracing.Trace(), _kept_apart((args, kwargs), model)
        with _rewrite.tracing_lock, _nms_may_keep_few(), trace.watching():
            program = torch.export.export(model, *apart, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot export the module: {error}") from error
    if probes:
        _blind_spots.note(program, model, (args, kwargs or {}), trace)
    return program


@contextlib.contextmanager
def _nms_may_keep_few() -> Iterator[None]:
    """Drops torchvision's claim that `nms` keeps at least two boxes, which calls would assert."""

    def kept(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)

    with contextlib.ExitStack() as stack:
        if "torchvision" in sys.modules:
            library = stack.enter_context(torch.library._scoped_library("torchvision", "FRAGMENT"))
            torch.library.register_fake("torchvision::nms", kept, lib=library, allow_override=True)
        yield


def _kept_apart(examples: Any, model: torch.nn.Module) -> Any:
    """Gives each tensor its own storage, or the export would merge arguments that share one."""
    weights = [*model.parameters(), *model.buffers()]
    seen = {x.untyped_storage()._cdata for x in weights if _subclasses.is_plain(x)}

    def own(x: Any) -> Any:
        if not _subclasses.is_plain(x):
            return x
        if x.untyped_storage()._cdata not in seen:
            seen.add(x.untyped_storage()._cdata)
            return x
        like_it = x.new_empty_strided(x.shape, x.stride())  # An export reads no element.
        vars(like_it).update(vars(x))  # Such as marks of dynamic sizes.
        return like_it

    return pytree.tree_map(own, examples)


def import_program(
    program: ExportedProgram, operators: Mapping[str, Callable[..., Any]], files: list[Path]
) -> _compiler.Module:
    """Adds the files that the operators' C functions are in to `files`."""
    return parse(program)[1].to_module(converters(operators, files))


def converters(operators: Mapping[str, Callable[..., Any]], files: list[Path]) -> dict[str, Any]:
    return dict(_converter(name, function, files) for name, function in operators.items())


def parse(program: ExportedProgram) -> tuple[ExportedProgram, _compiler.Program]:
    """Decomposes a program, and passes the importer its `.pt2` JSON. Weights are borrowed."""
    program, parsed = decompose(program)
    config: dict[str, Any] = {}
    storages, parameters = {}, set(program.graph_signature.parameters)
    for name, tensor in {**program.state_dict, **program.constants}.items():
        if not _subclasses.is_plain(tensor):
            config[name] = {"use_pickle": True}
            continue
        if tensor.is_meta:
            raise FormatError(f"the weight '{name}' has no data: it is a meta tensor")
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise UnsupportedError(
                f"the export has lost a tensor, '{name}', as it does under torch.func.grad"
            )
        tensor = tensor.detach().resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        key = str(storage._cdata)
        storages[key] = (
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).numpy(),
            storage,
        )
        meta = serialize._dataclass_to_dict(serialize.serialize_tensor_meta(tensor))
        config[name] = {"path_name": key, "tensor_meta": meta, "is_param": name in parameters}
    arrays = {key: array for key, (array, _) in storages.items()}
    parsed.add_weights(json.dumps({"config": config}), arrays)
    return program, parsed


def _converter(name: str, function: Callable[..., Any], files: list[Path]) -> tuple[str, Any]:
    """The function gets the arguments as the operator's schema lists them, defaults included."""
    from flambeau.nn._compile import as_converter

    library, op, overload, *_ = [*name.replace("::", ".").split("."), "default", "default"]
    try:
        operator = getattr(getattr(getattr(torch.ops, library), op), overload)
    except AttributeError:
        raise InputError(f"PyTorch has no operator '{name}'") from None
    if operator._schema.is_mutable or any(x.alias_info for x in operator._schema.returns):
        raise UnsupportedError(f"{name} writes to or aliases an argument; make it give new tensors")

    def call(given: dict[str, Any]) -> Any:
        values = [(x, given.get(x.name, x.default_value)) for x in operator._schema.arguments]
        keywords = {x.name: value for x, value in values if x.kwarg_only}
        return function(*(value for x, value in values if not x.kwarg_only), **keywords)

    return str(operator), as_converter(call, files)


def decompose(program: ExportedProgram) -> tuple[ExportedProgram, _compiler.Program]:
    """Decomposes unsupported operators where PyTorch can. Returns the program and its parse."""
    with _rewrite.tracing_lock, _tracing.all_size_functions():
        program = _rewrite.guard_merged_inputs(_subclasses.unwrap_weights(program))
        program = _rewrite.spell_out_flex_attention(program)
        parsed = _compiler.Program.parse(_to_json(program))
        missing = parsed.missing_operators()
        simpler = _rewrite.decompose(program, missing) if missing else program
        return simpler, parsed if simpler is program else _compiler.Program.parse(_to_json(simpler))


def _to_json(program: ExportedProgram) -> str:
    serializer = serialize.GraphModuleSerializer(program.graph_signature, [])
    try:
        module = serialize._dataclass_to_dict(serializer.serialize(program.graph_module))
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot serialise the program: {error}") from error
    fields: dict[str, Any] = {}
    call: Any = program.module_call_graph[0].signature
    signature = {
        "in_spec": json.dumps([1, _tree(call.in_spec, fields)]),
        "out_spec": json.dumps([1, _tree(call.out_spec, fields)]),
        "forward_arg_names": call.forward_arg_names,
    }
    module.update(module_call_graph=[{"signature": signature}], treespec_namedtuple_fields=fields)
    ranges = serialize.serialize_range_constraints(program.range_constraints)
    blind_spots = program.graph_module.meta.get(_blind_spots.META_KEY, {})
    root = {
        "schema_version": {"major": schema.SCHEMA_VERSION[0]},
        "graph_module": module,
        "range_constraints": {size: dataclasses.asdict(span) for size, span in ranges.items()},
        "size_names": _size_names(program),
        "guards_code": [*program._guards_code, *blind_spots.get("guards", ())],
        "depends_on": blind_spots.get("depends_on", []),
        "is_decomposed": True,
    }
    return json.dumps(root, cls=serialize.EnumEncoder)


def _size_names(program: ExportedProgram) -> dict[str, str]:
    """Maps PyTorch's symbols to the names of the user's `Dim`s. A saved program has lost them."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    mode = next(filter(None, (getattr(value, "fake_mode", None) for value in values)), None)
    if mode is None or mode.shape_env is None:
        return {}
    names = {}
    for symbol, sources in mode.shape_env.var_to_sources.items():
        for source in sources:
            key = source.name() if callable(source.name) else source.name  # Varies by version.
            name = mode.shape_env.source_name_to_debug_name.get(key, "")
            if name.isidentifier() and name.isascii():
                names[str(symbol)] = name
    return names


def _tree(spec: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Serialises a pytree spec as PyTorch does, but classes need no registered name."""
    if spec.is_leaf():
        return {"type": None}
    name, context = f"{spec.type.__module__}.{spec.type.__qualname__}", spec.context
    if pytree.is_namedtuple_class(context):
        context = f"{len(fields)}.{context.__name__}"
        fields[context] = {"field_names": spec.context._fields}
    else:
        context = describe_context(spec.type, context)
    # The method came with torch 2.10.
    parts = spec.children() if hasattr(spec, "children") else spec.children_specs
    children = [_tree(child, fields) for child in parts]
    return {"type": name, "context": context, "children_spec": children}
