"""Work that no output needs is left out: rows that are sliced away, and keys that a mask hides."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import Function, check, export
from torch import inf, nan, nn, randn


def encoder(pick):
    layer = nn.TransformerEncoderLayer(32, 2, 80, batch_first=True, norm_first=True)
    return nn.Sequential(layer, nn.LayerNorm(32), Function(pick)).eval()


PICKS = {
    "first": lambda x: x[:, 0],
    "last": lambda x: x[:, -1],
    "two": lambda x: x[:, 0] - x[:, 2],
    "strided": lambda x: x[:, 1::4],
    "one_of_the_batch": lambda x: x[-1],
    "corner": lambda x: x[0, -1, :5],
    "mean_of_a_few": lambda x: x[:, :3].mean(1),
    "padded": lambda x: F.pad(x[:, :2], (0, 0, 2, 1)),
    "by_data": lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
    "none": lambda x: x[:, :0],
    "also_whole": lambda x: (x[:, 0], x),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("pick", PICKS)
def test_a_slice_of_a_layer_has_its_values(pick, dynamic):
    calls = [randn(3, 20, 32), *[randn(2, 7, 32)] * dynamic]
    check(encoder(PICKS[pick]), *calls, dynamic=dynamic)


@pytest.mark.parametrize("pick", ["first", "last"])
def test_a_classifier_computes_one_row_of_its_last_layer(cli, pick):
    torch.export.save(export(encoder(PICKS[pick]), randn(3, 20, 32), dynamic=True), "m.pt2")
    graph = cli("compile m.pt2 --emit graph")
    (rows,) = re.findall(r"f32\[([^\]]*), 80\] = contraction", graph)
    assert "*" not in rows


def padding(queries, keys):
    return torch.arange(keys) < torch.tensor([keys - 70, 0, 3, keys])[:, None, None, None]


def window(queries, keys):
    return (torch.arange(queries)[:, None] * 3 - torch.arange(keys)).abs() < 20


def library(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def filled(q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -inf).softmax(-1) @ v


def added(q, k, v, mask):
    return (q @ k.mT / 4 + torch.where(mask, 0, -inf)).softmax(-1) @ v


@pytest.mark.parametrize("mask", [padding, window, lambda *sizes: padding(*sizes).flip(-1)])
@pytest.mark.parametrize("attend", [library, filled, added])
def test_hidden_keys_change_nothing(attend, mask):
    def call(queries, keys):
        return randn(4, 2, queries, 16), *randn(2, 4, 2, keys, 16), mask(queries, keys)

    check(attend, call(70, 261), call(9, 123), dynamic=True)


@pytest.mark.parametrize("attend", [filled, added])
def test_a_hidden_key_that_is_not_finite_still_spoils_the_result(attend):
    calls = []
    for operand, value in (1, nan), (1, inf), (2, nan), (2, -inf), (1, 3e38):
        tensors = randn(3, 4, 2, 200, 16)
        tensors[0] = tensors[0].abs() + 1
        tensors[operand, 0, 1, 190] = value
        calls.append((*tensors, padding(200, 200)))
    check(attend, *calls)
