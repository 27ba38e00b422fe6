"""Transposed, grouped and integer convolutions."""

import pytest
import torch
import torch.nn.functional as F
from support import check, peak_bytes
from torch import nn, randn
from torch.nn.utils import parametrizations


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(6, 4, 4, 2, 1),
        nn.ConvTranspose2d(6, 4, (5, 3), (2, 3), (2, 0), (1, 2), groups=2),
        nn.ConvTranspose2d(6, 6, (1, 2), 3, output_padding=2, groups=6),
        nn.ConvTranspose2d(6, 4, 3, 2, dilation=2),
    ],
    ids=["even", "uneven", "gaps", "dilated"],
)
def test_a_transposed_convolution_by_phases(layer):
    x = randn(2, 6, 5, 7)
    x[0, 0, 2, 3] = torch.nan
    check(layer, x, randn(1, 6, 1, 1), dynamic=True)


def test_a_transposed_convolution_stores_no_taps(cli):
    x = randn(1, 16, 40, 40)
    assert peak_bytes(cli, check(nn.ConvTranspose2d(16, 16, 9), x)) < 8 * x.nbytes


@pytest.mark.parametrize("group", [2, 4, 8])
def test_small_groups_of_channels(group):
    layer = nn.Conv2d(40, 40, 3, (1, 2), 1, groups=40 // group)
    x = randn(2, 40, 6, 11)
    x[0, 17, 2, 2] = torch.inf
    check(layer, x, randn(1, 40, 2, 3), dynamic=True)


def test_a_depthwise_convolution_of_integers():
    x, weight = torch.randint(9, (1, 4, 5, 5)), torch.randint(9, (4, 1, 3, 3))
    check(lambda x, weight: F.conv2d(x, weight, groups=4), (x, weight))


def test_parametrised_weights():
    layers = nn.Sequential(
        parametrizations.weight_norm(nn.ConvTranspose1d(4, 6, 4, 2, 1)),
        parametrizations.weight_norm(nn.Conv1d(6, 4, 3, dilation=2, groups=2), dim=2),
        parametrizations.spectral_norm(nn.Conv1d(4, 3, 3)),
        parametrizations.weight_norm(nn.Conv1d(3, 1, 1), dim=None),
    )
    check(layers.eval(), randn(1, 4, 8), randn(1, 4, 21), dynamic=True)
