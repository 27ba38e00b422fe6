"""Operators with no converter, which PyTorch decomposes. The rest of the program stays as it is."""

import flambeau
import pytest
import torch
from support import assert_same, check, compiled, export
from torch import nn, rand, randn


def slope(x):
    return torch.ops.aten.sigmoid_backward(x, x)


def test_the_command_needs_a_decomposed_program(cli):
    program, x = export(slope, rand(3)), rand(3)
    assert_same(flambeau.compile(program)(x), slope(x))
    torch.export.save(program, "plain.pt2")
    assert "flambeau.decompose" in cli("compile plain.pt2 -o m.flam", status=1)
    torch.export.save(flambeau.decompose(torch.export.load("plain.pt2")), "simple.pt2")
    assert_same(flambeau.compile("simple.pt2")(x), slope(x))
    assert_same(torch.export.load("simple.pt2").module()(x), slope(x))


def test_only_that_operator_changes_and_the_original_does_not():
    program = export(lambda x: nn.functional.linear(slope(x), x).relu_(), rand(3, 3))
    before, after = str(program.graph), str(flambeau.decompose(program).graph)
    assert (str(program.graph), "sigmoid_backward.default" in after) == (before, False)
    assert all(op in after for op in ("aten.linear.default", "aten.relu_.default"))


def test_a_python_user_is_not_sent_to_decompose():
    with pytest.raises(flambeau.UnsupportedError) as caught:
        compiled(lambda x: torch.special.airy_ai(slope(x)), rand(3, 3))
    assert str(caught.value).count("cannot compile") == 1
    assert not any(word in str(caught.value) for word in ("decompose", "from Python"))


def test_dynamic_sizes_stay_dynamic():
    check(lambda x: slope(x).t() @ x, rand(3, 4), rand(9, 2), dynamic=True)


def test_the_stride_guard_stays():
    def function(x):
        flat = x.flatten()
        flat.mul_(0.5)
        return slope(flat), x.sum(0)

    with pytest.raises(flambeau.InputError, match="memory layout"):
        check(function, rand(4, 4))(rand(4, 4).t())


def test_autocast_stays():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return slope(x) @ x, slope((x @ x).abs())

    check(function, rand(4, 4))


def test_inside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 2, slope, torch.neg, (x,))

    check(function, rand(3) + 1, rand(3) / 2)


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.ones(3, 4))
        self.register_buffer("newest", self.history[2])
        self.total = torch.zeros(4)

    def forward(self, x):
        self.newest.add_(slope(x))
        self.total.add_(x)
        return self.history.sum(0), self.total * 2


def test_state_stays_shared_and_written():
    check(History(), rand(4), rand(4), rand(4))


def test_a_view_stays_a_view_and_lists_are_operands():
    def function(x):
        torch.ops.aten._reshape_alias(x, (9,), (1,)).mul_(2)
        return torch.ops.aten.chain_matmul([x, x, x.t()])

    check(function, randn(3, 3))
