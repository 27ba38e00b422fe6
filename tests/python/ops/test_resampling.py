"""Resizing and sampling images."""

import pytest
import torch
import torch.nn.functional as F
from support import check
from torch import randn


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_in_two_passes(mode):
    def resize(x):
        return F.interpolate(x, (20, 37), mode=mode, antialias=True)

    sizes = [(150, 301), (20, 9), (1, 37)]
    check(resize, *(randn(2, 3, *size) for size in sizes), dynamic=True)


def test_sampling_many_channels():
    def sample(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    check(
        sample,
        (randn(2, 19, 6, 7), randn(2, 5, 9, 2)),
        (randn(1, 3, 2, 2), randn(1, 2, 2, 2)),
        dynamic=True,
    )


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_far_outside_an_image(mode, padding):
    grid = torch.rand(1, 2, 6, 2) * 3 - 1.5
    grid[0, 1, :, 0] = torch.tensor([2e6, 5e9, 1e20]).repeat(2) * torch.tensor([1, -1]).repeat(3)
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, False), (randn(1, 2, 4, 7), grid))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "bicubic", "antialias": True, "size": (4, 13)},
        {"mode": "lanczos", "antialias": True, "size": (5, 3)},
        {"mode": "inter-area", "size": (4, 13)},
        {"mode": "inter-area", "size": (7, 5)},
        {"mode": "nearest", "scale_factor": 1.7},
        {"mode": "bilinear", "scale_factor": 0.6},
    ],
)
def test_resizing(options):
    check(lambda x: F.interpolate(x, **options), torch.randn(1, 2, 11, 9).double() * 9)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [1.1, 2.1, (1.3, 0.7), (1.009, 2.009)])
def test_resizing_by_a_factor_that_is_not_whole(mode, factor):
    calls = [torch.randn(1, 2, *size) for size in [(24, 30), (8, 9), (8, 30), (8, 140), (100, 9)]]
    check(lambda x: F.interpolate(x, scale_factor=factor, mode=mode), *calls, dynamic=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "shape", [(1, 8, 9), (1, 8, 8, 9), (1, 8, 140, 9), (1, 2, 140, 9), (1, 8, 3, 8, 9)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_nearest_resizing_follows_pytorchs_choice_of_kernel(mode, shape, dtype):
    def function(x):
        return [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (1.1, 2.1, 0.6)]

    x = (torch.rand(shape) * 255).to(dtype)
    check(function, x)
    check(function, x.movedim(1, -1).contiguous().movedim(-1, 1))
