"""Quantised weights and bfloat16 products, against PyTorch with the same rounding."""

import copy

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import Function, assert_same
from torch import nn
from torch.export import Dim

ROWS = [{0: Dim.AUTO}]


def rounded(weight, bits):
    groups, zero = weight.reshape(-1, 32), 2 ** (bits - 1)
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -zero).bfloat16().float()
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


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-7, 1e7, 1e30])
def test_weights_of_any_magnitude_keep_their_precision(scale):
    layer, x = nn.Linear(64, 48, bias=False), torch.randn(9, 64)
    layer.weight.mul_(scale)
    error = flambeau.compile(layer, (x,), quantize="int8")(x) - layer(x)
    assert error.abs().max() <= 0.01 * layer(x).abs().max()


def test_a_weight_that_is_not_finite_is_left_alone():
    layer, x = nn.Linear(64, 48), torch.randn(9, 64)
    layer.weight[3, 5], layer.weight[7, 0] = torch.inf, torch.nan
    assert_same(flambeau.compile(layer, (x,), quantize="int8")(x), layer(x))


@pytest.mark.parametrize(
    "look_up", [lambda table, i: table[i], lambda table, i: F.embedding(i, table)]
)
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min, None], ids=["inf", "min", "sines"])
def test_a_table_that_is_no_learned_embedding_is_left_alone(look_up, fill):
    class Table(nn.Module):
        def forward(self, positions):
            return look_up(self.table, positions)

    module, positions, sines = Table(), torch.tensor([3, 700]), torch.randn(1024, 1024).sin()
    module.register_buffer("table", sines if fill is None else torch.full_like(sines, fill).triu(1))
    model = flambeau.compile(module, (positions,), quantize="int8")
    assert torch.equal(model(positions), module(positions))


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
