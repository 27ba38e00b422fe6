"""Sizes that are symbolic, or that depend on data."""

import math

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import Function, check, compiled
from torch import randn, tensor
from torch.export import Dim
from torch.fx.experimental import dynamic_spec as spec


class Add(torch.nn.Module):
    def forward(self, x, y):
        return x.sum(0) + y.sum(0)


def test_one_artifact_serves_every_size():
    def function(x):
        return x[1:, ::2], x.flatten().roll(2) * x.shape[0], F.pad(x, (1, 2), "reflect"), x @ x.T

    check(function, randn(4, 6), randn(9, 33), randn(3, 5), dynamic=True)


def test_a_search_in_a_sequence_of_any_length():
    calls = [(randn(n).sort()[0], randn(9)) for n in (5, 64, 1000)]
    check(torch.searchsorted, *calls, dynamic=True)


def test_a_guard_may_hold_a_number_beyond_int64():
    calls = (randn(2, 3, 9), randn(4, 3, 3)), (randn(3, 3, 12), randn(4, 3, 5))
    check(lambda x, w: F.conv1d(x, w, padding="same", dilation=2), *calls, dynamic=True)


def test_a_long_chain_of_gathers():
    def function(x):
        i = x
        for _ in range(30):
            i = x[i]
        return i

    check(function, tensor([2, -1, 1, 0]))


def test_a_derived_size_is_solved_and_checked():
    n = Dim("n", max=8)
    model = flambeau.compile(Add(), (randn(8), randn(5)), dynamic_shapes=([2 * n], [n + 1]))
    assert model(torch.ones(6), torch.ones(4)) == 10
    for sizes, message in [
        ((7, 4), "'x'.*of the form.*got 7"),
        ((18, 10), "'x'.*between 0 and 16, got 18"),
        ((6, 5), "'y'.*size 4, to match axis 0 of 'x', got 5"),
    ]:
        with pytest.raises(flambeau.InputError, match=message):
            model(*map(torch.ones, sizes))


def test_a_shapes_spec_is_enforced():
    n = spec.ShapeVar("n", min=2, max=8)
    sizes = spec.ParamsSpec({"x": spec.TensorSpec([n]), "y": spec.TensorSpec([n * 2])})
    shapes = spec.ShapesSpec(sizes, assumptions=[n % 2 == 0])
    program = torch.export.export(Add(), (randn(4), randn(8)), dynamic_shapes=shapes, strict=True)
    model = flambeau.compile(program)
    assert model(torch.ones(6), torch.ones(12)) == 18
    for wrong in (0, 0), (3, 6), (10, 20), (4, 9):
        with pytest.raises(flambeau.InputError):
            model(*map(torch.ones, wrong))


def test_a_guard_is_enforced_and_quoted():
    model = compiled(lambda x: x + 1 if x.shape[0] % 3 == 0 else x, randn(6), dynamic=True)
    assert model(torch.zeros(9)).sum() == 9
    with pytest.raises(flambeau.InputError, match="% 3"):
        model(torch.zeros(7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_select(x > 0) * 2,
        lambda x: x[x[:, 0] > 0].sum(0),
        lambda x: (x.nonzero(), torch.where(x < 0)),
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: x.unique(dim=0),
        lambda x: x.unique_consecutive(return_counts=True),
        lambda x: x.repeat_interleave(x[:, 0].abs(), dim=0),
        lambda x: x.flatten().abs().bincount(),
        lambda x: torch.arange(x.abs().sum().item()),
        lambda x: x.tensor_split(x[0].abs()),
        lambda x: (F.one_hot(x.abs(), 3), x.narrow(0, -2, 1)),
    ],
)
def test_sizes_that_depend_on_data(function):
    check(function, tensor([[2, -1], [0, 2], [2, -1]]), torch.zeros(3, 2, dtype=torch.int64))


def test_a_check_on_an_item_is_enforced():
    def function(x, length):
        n = length.item()
        torch._check(n >= 0)
        torch._check(n <= 4)
        return x[:n], n

    model = check(function, (randn(6), tensor(3)), (randn(6), tensor(0)))
    with pytest.raises(flambeau.InputError, match="<= 4"):
        model(randn(6), tensor(5))


def test_an_integer_input_may_be_a_size():
    class Repeat(torch.nn.Module):
        def forward(self, x, count):
            return x.repeat(count)

    model = flambeau.compile(Repeat(), (randn(2), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    assert model(tensor([1.0, 2.0]), 4).tolist() == [1, 2] * 4


def test_a_size_of_the_examples_base_cancels_out_of_a_guard():
    class Sum(torch.nn.Module):
        def forward(self, x, y):
            return x.sum() + y.sum()

    auto = {0: torch.export.Dim.AUTO}
    program = torch.export.export(Sum(), (torch.ones(6), torch.ones(3)), dynamic_shapes=[auto] * 2)
    base, x, y = "L['x']._base.size()[1]", "L['x'].size()[0]", "L['y'].size()[0]"
    program._guards_code.append(f"({x}*{base}) == ({base}*2*{y})")
    model = flambeau.compile(program)
    assert model(torch.ones(8), torch.ones(4)) == 12
    with pytest.raises(flambeau.InputError, match="a condition of the export"):
        model(torch.ones(8), torch.ones(5))
    program._guards_code.append(f"{base} == {y}")
    with pytest.raises(flambeau.UnsupportedError, match="the example of 'x' is a view"):
        flambeau.compile(program)


def test_a_symbolic_size_of_one_broadcasts():
    def function(x, bias):
        row = bias[
            torch.sym_max(0, 1 - x.shape[0]) :
        ]  # As MPT has it: one row, of a symbolic count.
        products = torch.einsum("ij,ij->i", x, row), x[:, None] @ row[:, :, None]
        return x + row, row.expand(x.shape), products

    def call(rows):
        return torch.randn(rows, 4), torch.randn(1, 4)

    check(function, call(9), call(2), call(40), dynamic=True)


@pytest.mark.parametrize(
    "size",
    [lambda n: math.ceil(n / 8) * 8, lambda n: math.floor(n * 1.5), lambda n: round(n * 1.3)],
)
def test_a_size_that_is_rounded(size):
    module = Function(lambda x: F.pad(x, (0, size(x.shape[0]) - x.shape[0])))
    model = flambeau.compile(module, (randn(21),), dynamic_shapes=(({0: Dim.AUTO},),))
    for x in randn(21), randn(40), randn(7):
        assert model(x).equal(module(x))


def test_a_float_from_a_condition_on_a_size():
    def function(x):
        n = x.shape[0]
        return x * torch.sym_float(torch.sym_ite(n % 2 == 1, 2, 3)) + n % 4 * 0.25

    check(function, *map(randn, (5, 6, 7, 32)), dynamic=True)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_nonzero_across_many_blocks(share):
    calls = [torch.rand(length) < share for length in (700, 1, 256, 257, 40000)]
    check(torch.nonzero, *calls, dynamic=True)


def test_bags_that_are_empty_or_long():
    weight, ids = torch.randn(50, 20), torch.randint(50, (1400,))
    offsets = torch.tensor([0, 0, 256, 513, 513])
    for mode in "sum", "mean", "max":
        check(lambda *x, mode=mode: F.embedding_bag(*x, mode=mode), (ids, weight, offsets))
