"""A pixel reaches only the results whose window it is in, as in a direct convolution."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import TARGET, Function, check, compiled, export
from support.programs import shell
from torch import inf, nan, nn, randn


def layer(weight=None):
    conv = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    if weight is not None:
        conv.weight.copy_(weight)
    return conv


def has_winograd(model):
    return any("winograd" in name for name in model._native.kernels)


def assert_as_close_as_a_direct_sum(model, conv, x):
    """Each result's error is held against the pixels that it weighs, and no others."""
    exact = F.conv2d(x.double(), conv.weight.double(), padding=1)
    weighs = (conv.weight != 0) * conv.weight.abs().max().double()
    terms = F.conv2d(x.double().abs(), weighs, padding=1)
    actual, finite = model(x).double(), exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True)
    assert ((actual - exact).abs() <= 2e-6 * terms + 1e-42)[finite].all()


@pytest.fixture(scope="module", params=[(1, 64, 32, 30), (3, 64, 10, 6)], ids=["four", "two"])
def case(request):
    torch.manual_seed(0)
    with torch.no_grad():
        conv, x = layer(), randn(request.param)
        model = compiled(conv, x)
    assert has_winograd(model) == (TARGET not in ("cuda", "opencl"))
    return model, conv, x


@pytest.mark.parametrize("value", [1e3, 1e6, -1e9, 3e38, inf, -inf, nan])
@pytest.mark.parametrize("where", [(..., 3, 4), (0, 5, 0, 0), (0, 63, -1, -1), (..., 2)])
def test_an_outlier_stays_in_its_window(case, where, value):
    model, conv, x = case[0], case[1], case[2].clone()
    x[where] = value
    assert_as_close_as_a_direct_sum(model, conv, x)


@pytest.mark.parametrize("scale", [0, 1e-6, 1e-40])
def test_a_quiet_region_hears_nothing_of_a_loud_one(case, scale):
    model, conv, x = case[0], case[1], case[2].clone()
    x[..., 1:19, 2:22] *= scale
    assert_as_close_as_a_direct_sum(model, conv, x)


def test_a_filter_that_ignores_a_tap_or_a_channel_is_deaf_to_it():
    causal, selecting, x = randn(64, 64, 3, 3), randn(64, 64, 3, 3), randn(1, 64, 32, 32)
    causal[..., 2, :] = selecting[:9, 7] = 0
    x[:, 7] *= 1e7
    x[..., ::3, :] *= 1e5
    for conv in layer(causal), layer(selecting):
        assert_as_close_as_a_direct_sum(compiled(conv, x), conv, x)


def test_counts_are_exact():
    conv, x = layer(torch.ones(())), (randn(1, 64, 32, 32) > 0).float()
    assert torch.equal(compiled(conv, x)(x), conv(x))


@pytest.mark.parametrize("use", [lambda y: y > 0, lambda y: (y * 2).long(), torch.floor])
def test_what_is_compared_or_rounded_is_summed_directly(use):
    conv = layer(torch.ones(()))
    model = check(nn.Sequential(conv, Function(use)), randn(1, 64, 32, 32).round())
    assert not has_winograd(model)


def test_a_partial_convolution_sees_its_holes():
    conv, ones, known = layer(), torch.ones(64, 64, 3, 3), torch.ones(1, 64, 32, 32)
    known[..., 5:18, 7:22] = 0

    def function(x, known):
        seen = F.conv2d(known, ones, padding=1)
        return F.conv2d(x * known, conv.weight.detach(), padding=1) / seen.clamp_min(1), seen == 0

    check(function, (randn(1, 64, 32, 32), known))


@pytest.mark.parametrize("channels", [64, 75])
def test_preferring_size_stores_each_filter_once(cli, channels):
    conv, x = nn.Conv2d(channels, 64, 3, padding=1, bias=False), randn(1, channels, 32, 30)
    program = export(conv, x)
    torch.export.save(program, "m.pt2")
    assert "growth   5.0" in cli("inspect m.pt2")
    assert "growth" not in cli("inspect m.pt2 --prefer size")
    assert "speed or size, got 'small'" in cli("inspect m.pt2 --prefer small", status=1)
    model = flambeau.compile(program, prefer="size")
    assert has_winograd(model)
    assert_as_close_as_a_direct_sum(model, conv, x)
    x[..., 3, 4] = 1e9
    assert_as_close_as_a_direct_sum(model, conv, x)


def test_compiling_says_when_a_large_file_has_grown(cli):
    program = export(nn.Conv2d(384, 384, 3, padding=1), randn(1, 384, 32, 32))
    torch.export.save(program, "m.pt2")
    assert "--prefer size" in shell("flambeau compile m.pt2 -o first.flam 2>&1")
    assert shell("flambeau compile m.pt2 -o m.flam --prefer size 2>&1") == ""
    torch.export.save(export(nn.Conv2d(64, 64, 3), randn(1, 64, 32, 32)), "small.pt2")
    assert shell("flambeau compile small.pt2 -o n.flam --asset first.flam 2>&1") == ""
    with pytest.warns(UserWarning, match='transformed for speed.*prefer="size"'):
        flambeau.compile(program)
