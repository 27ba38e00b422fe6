"""Holding a compiled function against PyTorch."""

import copy
import json
import os

import flambeau
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

TARGET = os.environ.get("FLAMBEAU_TEST_TARGET", "host")
GPU_TARGET = "cuda" if TARGET == "cuda" else "opencl"
TOLERANCES = {  # Relative and absolute. Any other dtype must be equal.
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 2e-5),
    torch.complex128: (1e-7, 1e-7),
    torch.complex64: (1e-4, 2e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}

# The most that `quantize` adds to the relative error of one layer of normal numbers.
ERRORS = {"int16": 2e-4, "int8": 7e-3, "int4": 1e-1, "w8a8": 1.5e-2, "w4a8": 1e-1}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(function, *args, dynamic=False):
    """With `dynamic`, every size is symbolic that PyTorch lets be."""
    shapes = pytree.tree_map(lambda x: [Dim.AUTO] * x.ndim if torch.is_tensor(x) else None, args)
    return torch.export.export(
        Function(function).eval(),
        copy.deepcopy(args),
        dynamic_shapes=(shapes,) if dynamic else None,
    )


def compiled(function, *args, dynamic=False, target=TARGET):
    return flambeau.compile(export(function, *args, dynamic=dynamic), target=target, threads=2)


def assert_same(actual, expected):
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if torch.is_tensor(theirs):
            rtol, atol = TOLERANCES.get(theirs.dtype, (0, 0))
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        else:
            assert (type(ours), ours) == (type(theirs), theirs)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def check(function, *calls, dynamic=False, target=TARGET):
    """Compiles for the first call, and compares each one's results and writes with PyTorch's."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    model = compiled(copy.deepcopy(function), *calls[0], dynamic=dynamic, target=target)
    for call in calls:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        assert_same(model(*ours), function(*theirs))
        assert_same(ours, theirs)
    return model


def peak_bytes(cli, model):
    model.save("m.flam")
    return json.loads(cli("inspect m.flam --json"))["methods"][0]["call"]["working_bytes"]
