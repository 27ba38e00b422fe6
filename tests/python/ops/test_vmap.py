"""vmap, and the higher-order operators that are built on it."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import GPU_TARGET, TARGET, assert_same, check, compiled, export
from torch import rand, randn, vmap
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def listing(cli, function, *args):
    torch.export.save(export(function, *args), "m.pt2")
    return cli("compile m.pt2 --emit imported")


def one_example(row, picks, weight):
    scores = (row @ weight).softmax(0) + torch.outer(row, row) @ row @ weight
    counts = row.scatter_add(0, picks, row[picks])
    return scores.cumsum(0), row.sort()[0], counts, weight * 2


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_every_node_gets_an_axis(target, cli):
    def call(count):
        return randn(4, count), torch.randint(4, (count, 3)), randn(4, 5)

    function = vmap(one_example, in_dims=(1, 0, None))
    check(function, call(6), target=target)
    assert "loop(" not in listing(cli, function, *call(6))


def test_an_index_of_one_example_is_out_of_bounds():
    x, picks = randn(3, 4), torch.tensor([[0], [1], [2]])
    model = check(vmap(lambda row, i: row[i]), (x, picks))
    with pytest.raises(flambeau.InputError, match="between -4 and 3, got 9"):
        model(x, torch.tensor([[0], [9], [11]]))


def test_a_mask_from_four_levels():
    def function(padding):
        def allows(batch, _head, query, key):
            return (key <= query) & padding[batch, key]

        for axis in reversed(range(4)):
            allows = vmap(allows, tuple(0 if i == axis else None for i in range(4)))
        positions = torch.arange(padding.shape[1])
        return allows(torch.arange(padding.shape[0]), torch.arange(2), positions, positions)

    check(function, rand(2, 5) > 0.3, rand(3, 70) > 0.3, dynamic=True)


def test_what_cannot_take_an_axis_runs_in_a_loop(cli):
    def function(images, filters):
        return F.conv2d(images, filters), torch.linalg.inv(images[0] + torch.eye(6) * 9)

    call = randn(3, 2, 6, 6), randn(3, 4, 2, 3, 3)
    check(vmap(function), call)
    assert "loop(" in listing(cli, vmap(function), *call)


@pytest.mark.parametrize(("randomness", "distinct"), [("same", 1), ("different", 5)])
def test_random_numbers(randomness, distinct):
    function = vmap(lambda row: row + torch.rand(3), randomness=randomness)
    assert len(compiled(function, torch.zeros(5, 3))(torch.zeros(5, 3)).unique(dim=0)) == distinct


def test_a_write_to_an_operand_is_refused():
    with pytest.raises(flambeau.UnsupportedError, match="clone the operand"):
        compiled(vmap(lambda row: row.mul_(2)), randn(2, 3))


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_linear_recurrence(mode, reverse):
    def join(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    def function(decay, x):
        return associative_scan(join, (decay, x), 1, reverse, mode)

    check(function, (rand(2, 11, 3), randn(2, 11, 3)))


def test_flex_attention_with_a_bias_a_mask_and_grouped_heads(cli):
    bias = randn(20)
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i > 0), None, None, 20, 20, "cpu")

    def function(q, k, v):
        def modify(score, _batch, head, i, j):
            return score.tanh() * 3 - (i - j).abs() * head + bias[j]

        return flex_attention(q, k, v, modify, mask, enable_gqa=True)

    call = randn(2, 4, 20, 16), randn(2, 2, 20, 16), randn(2, 2, 20, 16)
    check(function, call)
    torch.export.save(flambeau.decompose(export(function, *call)), "m.pt2")
    cli("compile m.pt2 -o m.flam")
    assert_same(flambeau.load("m.flam")(*call), function(*call))


def test_flex_attention_of_any_length():
    def function(q):
        return flex_attention(q, q * 2, q + 1, lambda score, b, h, i, j: score - (i - j).abs() / 4)

    check(function, randn(2, 2, 16, 16), randn(2, 2, 37, 16), dynamic=True)


@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_each_of_two_nested_maps_keeps_to_its_own_randomness(outer, inner):
    noisy = vmap(vmap(lambda row: row + rand(4), randomness=inner), randomness=outer)
    y = compiled(noisy, torch.zeros(3, 3, 4))(torch.zeros(3, 3, 4))
    assert len(y.unique()) == 4 * 3 ** [outer, inner].count("different")
    assert y[0].equal(y[1]) == (outer == "same")


def test_flex_attention_whose_mask_reads_an_input():
    def within_documents(q, documents):
        mask = create_block_mask(
            lambda b, h, i, j: documents[b, i] == documents[b, j], 2, None, 20, 20, "cpu"
        )
        return flex_attention(q, q, q, block_mask=mask)

    check(within_documents, (randn(2, 2, 20, 8), torch.randint(3, (2, 20)).sort().values))
