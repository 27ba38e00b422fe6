"""Rows that are sliced away are never computed."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import Function, check, export
from torch import nn, randn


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
