"""Watches a module while PyTorch exports it, for what the export would not record."""

from __future__ import annotations

import contextlib
import dis
import itertools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch._export import verifier
from torch._export.serde import serialize
from torch.overrides import TorchFunctionMode

from flambeau._recurrent import Recurrences

_LAYOUT_QUERIES = {
    getattr(torch.Tensor, name)
    for name in ("is_contiguous", "stride", "storage_offset", "dim_order")
}
_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_UNUSUAL_SEED = 0x5EED_F1A3_BEA0  # So that any seed which the module sets is a change.
# Functions of sizes that the importer has, and that PyTorch traces but then refuses to keep.
_SIZE_FUNCTIONS = {math.ceil, math.floor, round, operator.abs, operator.xor} | {
    function for name, function in vars(torch).items() if name.startswith("_sym_")
}


class Trace(TorchFunctionMode):
    """What the module's own code did during one export."""

    def __init__(self) -> None:
        super().__init__()
        self.comparisons: list[tuple[Callable[[Any, Any], bool], Any, Any]] = []  # On sizes.
        self.asks_layout = self.sets_seed = False
        self._code: set[CodeType] = set()
        self._recurrences = Recurrences()

    @property
    def tests_identity(self) -> bool:
        """Whether any function that ran has an `is` between two variables, or calls `id`."""
        return any(
            now.argval == "id" or (now.opname == "IS_OP" and before.opname != "LOAD_CONST")
            for code in self._code
            for before, now in itertools.pairwise(dis.get_instructions(code))
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for compare in _COMPARISONS:
                stack.enter_context(self._noting(f"__{compare.__name__}__", compare))
            stack.enter_context(self._noting("__bool__", operator.ne))
            stack.enter_context(torch.random.fork_rng([]))
            torch.default_generator.manual_seed(_UNUSUAL_SEED)
            for context in self._recurrences.unchecked_layers(), all_size_functions(), self:
                stack.enter_context(context)
            yield
            self.sets_seed |= torch.initial_seed() != _UNUSUAL_SEED

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As it is for the branches of torch.cond.
            return func(*args, **kwargs)
        frames = [frame for frame in _callers() if _is_the_modules(frame)]
        self._code.update(frame.f_code for frame in frames)
        self.asks_layout |= bool(frames) and func in _LAYOUT_QUERIES
        self.sets_seed |= torch.initial_seed() != _UNUSUAL_SEED
        if frames and func is torch.Tensor.contiguous:
            # The method skips the operator for a contiguous example.
            func = torch.ops.aten.contiguous.default
        return (self._recurrences.replacement(func, args) or func)(*args, **kwargs)

    def _noting(self, name: str, compare: Callable[[Any, Any], bool]) -> Any:
        method = getattr(torch.SymInt, name)

        def noted(size: torch.SymInt, *other: Any) -> Any:
            if _is_the_modules(sys._getframe(1)):
                self.comparisons.append((compare, size, other[0] if other else 0))
            return method(size, *other)

        return mock.patch.object(torch.SymInt, name, noted)


@contextlib.contextmanager
def all_size_functions() -> Iterator[None]:
    """Lets PyTorch verify and serialise a program that applies `math.ceil` etc. to a size."""
    allowed = verifier.Verifier.allowed_op_types

    def with_functions(self: Any) -> tuple[type, ...]:
        return *allowed(self), FunctionType, BuiltinFunctionType

    with (
        mock.patch.object(verifier.Verifier, "allowed_op_types", with_functions),
        mock.patch.object(serialize, "_SYM_OPS", {*serialize._SYM_OPS, *_SIZE_FUNCTIONS}),
    ):
        yield


def _callers() -> Iterator[FrameType]:
    """The stack frames from the innermost up to, but not including, `torch.export.export`."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not torch.export.export.__code__:
        yield frame
        frame = frame.f_back


def _is_the_modules(frame: FrameType) -> bool:
    """Whether the frame is in the module's own code, and not in PyTorch's or Flambeau's."""
    file = frame.f_code.co_filename
    return not file.startswith(_LIBRARIES) and "contextlib" not in file
