"""Products of bfloat16, against PyTorch with the same rounding."""

import copy

import flambeau
import pytest
import torch
from support import Function, assert_same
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
