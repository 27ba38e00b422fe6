"""What test_opencl.py runs on a device that has no float64."""

import flambeau
import pytest
import torch
from support import assert_same, check, compiled
from support.gpu_programs import program


@pytest.mark.parametrize("name", ["layer_norm", "long_rows", "fft", "factorisations"])
def test_a_model_with_no_float64_runs(name):
    check(*program(name), target="opencl")


def test_sizes_numbers_and_special_functions():
    def function(x):
        special = torch.special
        curves = x.digamma(), x.i0(), special.erfcx(x * 9), special.ndtri((-9 * x.abs()).exp())
        sums = x.logcumsumexp(0), x.cumsum(0) * x.size(0) ** -0.5
        return *curves, *sums

    check(function, torch.randn(50), torch.randn(7), dynamic=True, target="opencl")


def test_imitated_arithmetic_has_the_bits_of_the_real_one():
    def function(a, b, single):
        x, y = a.view(torch.float64), b.view(torch.float64)
        reals = x + y, x - y, x * y, x / y, x.sqrt(), x.floor(), x.ceil(), x.trunc(), x.round()
        reals += a.double(), single.double(), x.float().double(), x.maximum(y) + 0
        bits = [z.where(z == z, 1).view(torch.int64) for z in reals]
        return *bits, x < y, x <= y, x == y, x.clamp(-9e18, 9e18).nan_to_num().long()

    edges = [
        0,
        5e-324,
        1e-310,
        2.3e-308,
        1e-45,
        0.5,
        1,
        1.5,
        2.5,
        2**52 - 0.5,
        3.4028235e38,
        1.7e308,
    ]
    edges = torch.tensor([*edges, torch.inf, torch.nan], dtype=torch.float64)
    pairs = torch.cartesian_prod(*[torch.cat([edges, -edges])] * 2).view(torch.int64)
    any_bits = torch.randint(-(2**63), 2**63 - 1, (20_000, 2))
    near = any_bits[:, :1] + (any_bits >> torch.randint(4, 64, (20_000, 2)))
    a, b = (
        torch.cat([pairs, any_bits, near, torch.randn(9000, 2).double().view(torch.int64)])
        .t()
        .contiguous()
    )
    inputs = a, b, a.int().view(torch.float32)
    # PyTorch's square root is not always the nearest.
    assert_same(*(compiled(function, *inputs, target=each)(*inputs) for each in ("opencl", "host")))


def test_float64_of_the_models_own_is_refused():
    x = torch.ones(3)
    for function, message in (
        (torch.Tensor.double, "holds float64"),
        (lambda x: x.igamma(x), "igamma"),
    ):
        with pytest.raises(flambeau.UnsupportedError, match=message):
            compiled(function, x, target="opencl")(x)
