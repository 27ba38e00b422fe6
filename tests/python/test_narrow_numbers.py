"""Quantised weights and bfloat16 products, against PyTorch with the same rounding."""

import copy

import flambeau
import pytest
import torch
from support import Function, assert_same
from torch import nn
from torch.export import Dim

ROWS = [{0: Dim.AUTO}]


def rounded(weight, bits):
    groups, zero = weight.reshape(-1, 32), 2 ** (bits - 1)
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -zero).half().float()
    return ((groups / scales).round().clamp(-zero, zero - 1) * scales).reshape(weight.shape)


@pytest.mark.parametrize("target", ["host", "x86-64-v3"])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_are_rounded_in_groups(bits, target):
    ours, x = nn.Sequential(nn.Linear(96, 70), nn.ReLU(), nn.Linear(70, 5)), torch.randn(131, 96)
    model = flambeau.compile(ours, (x,), None, ROWS, quantize=f"int{bits}", target=target)
    theirs = copy.deepcopy(ours)
    theirs[0].weight.copy_(rounded(theirs[0].weight, bits))  # The other has no whole groups.
    torch.testing.assert_close(model(x), theirs(x), rtol=0, atol=1e-4)
    for rows in range(1, 9):
        assert torch.equal(model(x[:rows]), model(x)[:rows])


def test_a_tied_embedding_is_stored_once_in_eight_bits(tmp_path):
    module = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 4000, bias=False))
    module[1].weight, ids = module[0].weight, torch.tensor([3999, 0, 17])
    model = flambeau.compile(module, (ids,), quantize="int4")
    model.save(tmp_path / "m.flam")
    assert 4000 * 64 < (tmp_path / "m.flam").stat().st_size < 4000 * 64 * 1.25
    module[0].weight.copy_(rounded(module[0].weight, 8))
    torch.testing.assert_close(model(ids), module(ids), rtol=0, atol=1e-3)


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
