"""Weights that stay in their mapped files, in their dtype, while a model computes in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from flambeau.llm._convert.quantised.stored import StoredParts
from flambeau.llm._convert.quantised.weight import QuantisedWeight
from flambeau.llm._convert.scratch import Scratch, multiplied, refuse_writing

_STORED = "_stored"  # Ends the name of the module that holds a quantised weight's parts.


class MappedWeight(Tensor):
    """Looks like float32 to transformers, but is never converted to float32 all at once.

    Tensors that loading derives from it, such as a stack of experts, go to a file in `scratch`.
    """

    stored: Tensor
    scratch: Scratch

    def __new__(cls, stored: Tensor, scratch: Scratch) -> MappedWeight:
        self = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), dtype=torch.float32, device=stored.device
        )
        self.stored, self.scratch = stored, scratch
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        weights = [x for x in tensors if isinstance(x, cls)]
        scratch = weights[0].scratch
        stored: Any = pytree.tree_map_only(cls, lambda x: x.stored, args)
        is_uniform = len(weights) == len(tensors) and len({x.stored.dtype for x in weights}) == 1
        if func.is_view:
            return pytree.tree_map_only(Tensor, lambda x: cls(x, scratch), func(*stored, **kwargs))
        if name == "clone":
            return cls(scratch.copy(stored[0]), scratch)
        if name in ("cat", "stack") and is_uniform:
            return cls(scratch.join(func.overloadpacket, *stored, **kwargs), scratch)
        if name == "zero_":  # The mapping is private, so the file keeps its values.
            func(*stored)
            return args[0]
        if name == "equal" and is_uniform:
            return func(*stored)
        if name in ("embedding", "index"):
            return func(*stored, **kwargs).float()
        if (product := multiplied(name, stored, kwargs)) is not None:
            return product
        refuse_writing(func, args, cls)
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.stored.float(), (args, kwargs))
        return func(*args, **kwargs)


def unwrap(model: torch.nn.Module) -> None:
    """Leaves plain tensors for the export: matrices as they are stored, and the rest in float32.

    A quantised weight leaves an empty parameter, and its parts in a module beside it.
    """
    plain: dict[Tensor, Tensor] = {}
    for module in list(model.modules()):
        is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
        for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(x, MappedWeight):
                stored = x.stored.float() if is_convolution else x.stored
                setattr(module, name, plain.setdefault(x, torch.nn.Parameter(stored, False)))
            elif isinstance(x, QuantisedWeight):
                if x not in plain:
                    module.add_module(name + _STORED, StoredParts(x.stored, x.is_transposed))
                setattr(
                    module, name, plain.setdefault(x, torch.nn.Parameter(torch.empty(0), False))
                )
        for name, buffer in list(module.named_buffers(recurse=False)):
            if isinstance(buffer, MappedWeight):
                setattr(module, name, buffer.stored.float())


def call_in_float32(model: torch.nn.Module, **arguments: Any) -> Any:
    """Widens half and quantised weights for the call. The compiler still stores them narrow."""
    wide = {name: x.float() for name, x in model.named_parameters() if x.dtype != torch.float32}
    for name, module in model.named_modules():
        if isinstance(module, StoredParts):
            wide[name.removesuffix(_STORED)] = module()
    return torch.func.functional_call(model, wide, (), arguments)
