"""Products of bfloat16, against PyTorch with the same rounding."""

import copy
import os
import subprocess
import sys

import flambeau
import pytest
import torch
from support import Function, assert_same, relative_error
from torch import nn


# The second variant imitates the first, so this runs whether or not the processor has the first.
@pytest.mark.parametrize(
    ("layer", "shape", "policy"),
    [
        (nn.Linear(301, 70), (19, 301), "medium"),
        (nn.Conv2d(5, 20, 3, padding=1), (2, 5, 9, 9), "conv=medium"),
    ],
)
def test_medium_precision_multiplies_bfloat16(layer, shape, policy):
    target = "x86-64-v4-bf16,x86-64-v3"
    x, theirs = torch.randn(shape), copy.deepcopy(layer)
    theirs.weight.copy_(theirs.weight.bfloat16())
    model = flambeau.compile(layer, (x,), precision=policy, target=target)
    assert_same(model(x), theirs(x.bfloat16().float()))
    assert_same(flambeau.compile(layer, (x,), precision="high", target=target)(x), layer(x))


def test_only_the_policy_decides_what_is_rounded():
    a, b = torch.randn(9, 40), torch.randn(40, 17)
    options = {"precision": "conv=medium", "target": "x86-64-v4-bf16,x86-64-v3"}
    assert_same(flambeau.compile(Function(torch.matmul), (a, b), **options)(a, b), a @ b)


def test_a_target_without_amx_adds_up_the_pieces_too(tmp_path):
    layer, x = nn.Linear(301, 70), torch.randn(19, 301)
    model = flambeau.compile(layer, (x,), precision="high", target="x86-64-v4-amx,x86-64-v3")
    model.save(tmp_path / "m.flam")
    x.numpy().tofile(tmp_path / "x")
    script = """
import flambeau, numpy
flambeau.load("m.flam")(numpy.fromfile("x", "float32").reshape(19, 301)).tofile("y")
"""
    environment = os.environ | {"FLAMBEAU_TEST_CPU": "x86-64-v3"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    y = torch.from_file(str(tmp_path / "y"), size=19 * 70).view(19, 70)
    assert 1e-6 < relative_error(y, layer(x)) < 1e-5


def bounded_by_a_count(x, w):
    y = x @ w
    return y, y.clamp(max=(y > 0).sum().item()) @ w


def reduced_for_each_element(x, w):
    y = x @ w
    return y, (y[..., None] * torch.arange(40) > 1).any(-1).nonzero()


def rounded_across_its_order(x, w):
    y = x.t().contiguous() + w
    return y, y @ w


@pytest.mark.parametrize(
    "function", [bounded_by_a_count, reduced_for_each_element, rounded_across_its_order]
)
def test_narrowing_a_value_that_is_also_a_result(function):
    call = tuple(torch.randint(-1, 2, (2, 70, 70)).float())  # Bfloat16 holds their sums exactly.
    options = {"precision": "medium", "target": "x86-64-v4-bf16,x86-64-v3"}
    assert_same(flambeau.compile(Function(function), call, **options)(*call), function(*call))
