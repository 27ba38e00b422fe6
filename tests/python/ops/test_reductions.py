"""Sums, spreads and norms, where a plausible formula loses its digits."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled
from torch import randn, tensor

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_a_mean_accumulates_in_its_dtype():
    x = tensor([[1e8, 1.0, -1e8, 1.0]])
    check(lambda x: x.mean(1, dtype=torch.float64), x)


def test_long_sums_do_not_drift():
    check(lambda x: (x.sum(), x.bfloat16().mean()), torch.full((2**22,), 0.1))


def test_norms_are_stable_far_from_zero():
    x = torch.randn(2, 4, 64, dtype=torch.float64) + 1e6
    check(lambda x: (F.group_norm(x, 2), F.layer_norm(x, (64,)), x.var(-1), x.softmax(-1)), x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 7, 768, 5001])
def test_a_constant_row_has_no_spread(width, dtype):
    def function(x):
        image = x.view(-1, 1, 1, width).expand(-1, 6, 3, -1)
        return (
            *(x.var(1, correction=0), x.t().std(0, correction=0), x - x.mean(1, keepdim=True)),
            *(F.layer_norm(x, (width,), eps=1e-12), F.group_norm(image, 2, eps=1e-12)),
            F.instance_norm(image, eps=1e-12),
            F.batch_norm(image.transpose(0, 1), None, None, training=True, eps=1e-12),
        )

    x = tensor([0.3, 3.3, -21.7, 0, 6e4], dtype=dtype)[:, None].repeat(1, width)
    assert not any(y.any() for y in compiled(function, x)(x))


def test_the_spread_of_huge_and_tiny_values_is_finite_and_not_zero():
    x = torch.randn(3, 50) * tensor([[1e30], [1e-30], [1]])
    model = compiled(lambda x: x.std(1), x)
    torch.testing.assert_close(model(x), x.std(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_degenerate_shapes(shape):
    check(
        lambda x: (x.sum(), x.exp().mean(), x.flatten().cumsum(0), x.nonzero(), x.softmax(0)),
        torch.ones(shape),
    )


def test_batch_norm_of_an_empty_vector():
    check(
        lambda x, m, v: F.batch_norm(x, m, v, training=True),
        (torch.ones(0), torch.ones(0), torch.ones(0)),
    )


@pytest.mark.parametrize("axis", [0, 2, -2])
def test_weight_norm_keeps_its_axis(axis):
    v = torch.randn(3, 4, 5)
    check(lambda v, g: torch._weight_norm(v, g, axis), (v, torch.norm_except_dim(v, 1, axis)))


def test_softmax_of_a_huge_product():
    def function(x, gain):
        scores = x * gain
        return scores.softmax(1) @ x.t(), (scores - scores.amax(1, keepdim=True)).exp()

    check(function, (randn(7, 21), torch.tensor(5e12)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_scans_along_each_axis(dtype):
    def scans(x):
        return [(x.cumsum(axis), x.cummax(axis)) for axis in range(3)], x.transpose(0, 2).cumsum(1)

    calls = [torch.randn(shape).mul(9).to(dtype) for shape in [(3, 50, 301), (2, 7, 1), (2, 1, 5)]]
    check(scans, *calls, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float32, torch.complex64])
def test_trapezoids_of_small_integers_wrap_around_as_in_pytorch(dtype):
    def areas(y, x):
        rules = torch.trapezoid, torch.cumulative_trapezoid
        return [f(y, **step) for f in rules for step in ({}, {"dx": 3}, {"x": x})]

    y, x = torch.tensor([[[100, 120, 3], [90, 1, 80]], [[5, 2, 127], [1, 2, 3]]]).to(dtype)
    check(areas, (y, x))
    for length in 0, 1:
        check(torch.trapezoid, y[:, :length] * 1.0)


def test_sum_to_size_widens_integers_only_if_it_sums():
    def sums(x):
        return x.sum_to_size(5, 1), x.sum_to_size(1, 1), x[0, 0].sum_to_size(())

    check(sums, torch.ones(5, 1, dtype=torch.int32))
