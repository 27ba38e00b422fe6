"""Builds a model directly, as `torch.nn` does, with no torch installed. See docs/nn.md."""

from flambeau._objects import Object, PagedCache
from flambeau.nn import functional, spec
from flambeau.nn._cache import CacheStep
from flambeau.nn._compile import compile
from flambeau.nn._custom import Extern, compute, reduce
from flambeau.nn._effects import Effect, Print, State
from flambeau.nn._expr import Expr
from flambeau.nn._layers import (
    GELU,
    Conv1d,
    Conv2d,
    Embedding,
    GroupNorm,
    LayerNorm,
    Linear,
    ReLU,
    RMSNorm,
    Sequential,
    SiLU,
)
from flambeau.nn._module import Module, ModuleList, Parameter
from flambeau.nn._tensor import Tensor

__all__ = [
    "GELU",
    "CacheStep",
    "Conv1d",
    "Conv2d",
    "Effect",
    "Embedding",
    "Expr",
    "Extern",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Object",
    "PagedCache",
    "Parameter",
    "Print",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "State",
    "Tensor",
    "compile",
    "compute",
    "functional",
    "reduce",
    "spec",
]
