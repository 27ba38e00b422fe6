"""Branches, loops, recurrent layers and the wrappers."""

import pytest
import torch
from support import check
from torch import nn, randn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop


def test_only_the_chosen_branch_runs():
    def function(x, i):
        return torch.cond(i.max() < 3, lambda x, i: x[i], lambda x, i: -x[:2], (x, i))

    check(function, (randn(3), tensor([2, 0])), (randn(3), tensor([9, 0])))


def test_a_while_loop_runs_as_often_as_the_data_says():
    def function(x):
        return while_loop(lambda n, x: x.sum() < 99, lambda n, x: (n + 1, x * 2), (tensor(0), x))

    check(function, torch.ones(3), torch.full((3,), 50.0))


def test_scan_and_map():
    def function(xs):
        last, rows = scan(lambda total, x: (total + x, total * x), torch.ones(3), xs)
        return last, rows, map_rows(lambda x: x.softmax(0), xs)

    check(function, randn(5, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 18, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 8, proj_size=3, bias=False),
        lambda: nn.GRU(5, 7, 2),
        lambda: nn.RNN(5, 4, nonlinearity="relu", bidirectional=True),
    ],
)
def test_recurrent_layers(make):
    check(make(), randn(3, 6, 5))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(cell):
    check(cell(5, 4), randn(3, 5))


def test_grad_mode_and_autocast_wrappers():
    def function(x):
        with torch.enable_grad():
            y = x + 1
        with torch.autocast("cpu", torch.bfloat16):
            return y @ y, y.exp()

    check(function, randn(4, 4))
