"""Convolutions, in the shapes and dtypes that reach each method."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, peak_bytes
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


@pytest.mark.parametrize("group", [2, 4, 8, 24])
def test_small_groups_of_channels(group):
    layer = nn.Conv2d(168, 168, 3, (1, 2), 1, groups=168 // group)
    x = randn(2, 168, 6, 11)
    x[0, 17, 2, 2] = torch.inf
    check(layer, x, randn(1, 168, 2, 3), dynamic=True)


@pytest.mark.parametrize("filters", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_small_groups_with_very_few_filters(filters, dtype):
    layer = nn.Conv2d(21, 3 * filters, (3, 5), (2, 1), 2, groups=3).to(dtype)
    x = randn(2, 21, 6, 11, dtype=dtype)
    x[0, 8, 2, 2] = torch.inf
    check(layer, x, randn(1, 21, 2, 3, dtype=dtype), dynamic=True)


@pytest.mark.parametrize("size", [2, 3])
def test_a_pixel_shuffle_after_a_convolution(size):
    layers = nn.Sequential(nn.Conv2d(16, 20 * size * size, 1), nn.PixelShuffle(size))
    check(layers, randn(2, 16, 5, 37))


@pytest.mark.parametrize("filters", [3, 8])
def test_few_filters_along_a_long_row(filters):
    check(nn.Conv1d(20, filters, 5, 1, 2), randn(2, 20, 1001), randn(1, 20, 3), dynamic=True)


@pytest.mark.parametrize("pixels", [(1, 17), (23, 21)])
def test_channels_come_first_in_the_input_and_the_result(pixels):
    layer = nn.Conv2d(20, 70, 1)
    check(lambda x, y: layer(x).relu() + y, (randn(1, 20, *pixels), randn(1, 70, *pixels)))


def test_a_3d_window_of_one_frame():
    layer = nn.Conv3d(3, 16, (1, 5, 5), 2, (1, 2, 2))
    check(layer, randn(2, 3, 5, 9, 12), randn(1, 3, 2, 3, 3), dynamic=True)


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


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (nn.Conv2d(32, 20, 3, padding=12, dilation=12), [(17, 9), (30, 40), (1, 1)]),
        (nn.Conv2d(64, 8, (3, 2), (2, 3), (9, 5), (7, 4), groups=2), [(12, 8), (5, 33)]),
        (nn.Conv1d(32, 16, 2, padding=40, dilation=60), [(9,), (70,)]),
        (nn.Conv3d(32, 32, 3, padding=1), [(3, 14, 15), (1, 2, 9)]),
        (nn.Conv3d(32, 32, (1, 3, 3), (2, 1, 1), (0, 1, 1)), [(5, 14, 15), (4, 3, 3)]),
        (nn.Conv2d(20, 20, (3, 31), padding=(1, 15), groups=20), [(4, 28), (2, 3), (3, 90)]),
        (nn.Conv1d(9, 9, 18, 2, 7, 3, groups=9), [(60,), (41,)]),
    ],
    ids=["dilated", "strided", "gaps", "video", "frames", "wide", "long"],
)
def test_taps_in_the_padding_add_nothing(layer, sizes, dynamic):
    calls = [randn(2 + n, layer.in_channels, *size) for n, size in enumerate(sizes)]
    calls[0].view(-1)[5] = torch.nan
    check(layer, *calls[: 9 if dynamic else 1], dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("arguments", [(64, 64, 3, 1, 1), (3, 16, 7, 2, 3), (32, 20, 2, 2)])
def test_a_half_convolution_rounds_once_and_counts_exactly(dtype, arguments):
    layer, x = nn.Conv2d(*arguments).to(dtype), randn(1, arguments[0], 20, 20).to(dtype)
    check(layer, x)
    for weight in layer.parameters():
        weight.copy_(torch.randint_like(weight, -1, 2))
    x = torch.randint_like(x, -1, 2)
    assert torch.equal(compiled(layer, x)(x), layer(x))


def test_same_padding_for_a_filter_of_dynamic_size():
    """The export then has a guard that the padding does not overflow."""
    calls = [(torch.randn(2, 3, 19), torch.randn(5, 3, taps)) for taps in (4, 6)]
    check(lambda x, w: F.conv1d(x, w, padding="same", dilation=3), *calls, dynamic=True)
