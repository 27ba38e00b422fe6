"""Dtypes and values at the edges, where a plausible formula goes wrong."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled
from torch import inf, nan, tensor

SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1e-40, -1e-9, 0.5, -1.0, 2.5, 89.0, -104.0, 6e4]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_special_values(dtype):
    names = ["exp", "log", "tanh", "erf", "sigmoid", "relu", "sign", "round", "log1p", "expm1"]
    names += ["rsqrt", "sin", "cos", "erfinv", "nan_to_num", "signbit", "frac"]
    check(lambda x: [getattr(x, name)() for name in names], tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_pairs_of_special_values(dtype):
    names = ["maximum", "fmin", "copysign", "logaddexp", "nextafter", "xlogy", "isclose"]
    x = tensor(SPECIAL, dtype=dtype)
    check(lambda a, b: [getattr(a, name)(b) for name in names], (x[:, None], x.clone()))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_round_as_pytorch_does(dtype):
    limits = torch.iinfo(dtype)
    a = tensor([limits.min + 1, limits.max, 0, 7, 100], dtype=dtype)[:, None]
    b = tensor([1, 3, 70, -2, -5]).to(dtype)
    check(
        lambda a, b: (
            a + b,
            a * b,
            a // b,
            a % b,
            a.fmod(b),
            a << b,
            a >> b,
            a**3,
            -a,
            a.sum(),
            a.div(b, rounding_mode="trunc"),
            a.gcd(b),
            a / b,
        ),
        (a, b),
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_integers_wrap_inside_a_floating_loss(dtype):
    def function(a, b):
        return (
            *(F.pairwise_distance(a, b), F.margin_ranking_loss(a, b, a % 2, reduction="none")),
            *(F.poisson_nll_loss(a % 7, b), F.cosine_embedding_loss(a, b, a[:, 0] % 2)),
            torch.einsum("ij->i", a),
        )

    check(function, tuple(torch.randint(256, (2, 5, 6)).to(dtype)))


def test_a_bound_outside_an_integer_dtype_does_not_wrap():
    check(
        lambda x: (x.clamp(-1, 300), F.hardtanh(x, -1, 5)), tensor([0, 50, 255], dtype=torch.uint8)
    )


def test_every_pair_of_dtypes_promotes():
    values = tuple(tensor([0, 1, 3]).to(dtype) for dtype in [torch.bool, *INTEGERS, *FLOATS])
    check(
        lambda *xs: [(a * b, a + b[2]) for a in xs for b in xs] + [(a + 1, a * 0.5) for a in xs],
        values,
    )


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scattered_sums_of_half_types_round_once(dtype):
    def function(x, row):
        zeros, index = x.new_zeros(4, 32), row[:, None].expand(-1, 32)
        return (
            zeros.index_add(0, row, x),
            zeros.scatter_add(0, index, x),
            zeros.scatter_reduce(0, index, x, "sum"),
            zeros.index_put((row,), x, accumulate=True),
            zeros.scatter_reduce(0, index, x, "mean", include_self=False) * len(x),
        )

    inputs = torch.ones(4096, 32, dtype=dtype), torch.zeros(4096, dtype=torch.long)
    for y in compiled(function, *inputs)(*inputs):
        assert (y.dtype, y[:, 0].tolist()) == (dtype, [4096, 0, 0, 0])


def test_a_cast_before_a_product_widens_it():
    a = torch.full((3, 8), 300.0).half()
    check(lambda a: (a.float() @ a.float().T, a.to(torch.float32) @ a.to(torch.float32).T), a)


def test_half_types_round_after_each_operator():
    x, y = torch.randn(2, 999).bfloat16()
    model = check(lambda x, y: x * y + x, (x, y))
    assert torch.equal(model(x, y), x * y + x)


def test_nan_wins_reductions_and_sorts_last():
    x = tensor([[1.0, nan, inf, nan], [2.0, 2.0, -inf, 0.0]])
    check(lambda x: (x.max(1), x.argmin(), x.cummax(1), x.sort(dim=1, stable=True), x.amin(0)), x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_degenerate_shapes(shape):
    check(
        lambda x: (x.sum(), x.exp().mean(), x.flatten().cumsum(0), x.nonzero(), x.softmax(0)),
        torch.ones(shape),
    )


def test_a_lone_power_does_not_round_its_exponent():
    check(lambda: torch.logspace(4.3, 5, 1, dtype=torch.bfloat16), ())


def test_batch_norm_of_an_empty_vector():
    check(
        lambda x, m, v: F.batch_norm(x, m, v, training=True),
        (torch.ones(0), torch.ones(0), torch.ones(0)),
    )


def test_bits_are_viewed_as_wider_and_narrower_dtypes():
    check(lambda x: [x.view(t) for t in (torch.int32, torch.int8, torch.int64)], torch.randn(3, 4))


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


@pytest.mark.parametrize("axis", [0, 2, -2])
def test_weight_norm_keeps_its_axis(axis):
    v = torch.randn(3, 4, 5)
    check(lambda v, g: torch._weight_norm(v, g, axis), (v, torch.norm_except_dim(v, 1, axis)))


def test_fold_sums_overlapping_windows():
    check(lambda x: F.fold(x, (5, 6), (2, 3), padding=1, stride=(1, 2)), torch.randn(2, 12, 18))


def test_a_query_that_sees_no_key_gives_zeros():
    mask = tensor([[True, False, True], [False, False, False]])
    inputs = torch.randn(1, 2, 2, 8), torch.randn(1, 2, 3, 8), mask
    check(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), inputs)


@pytest.mark.parametrize("name", ["i0", "i0e", "i1", "i1e", "erfcx", "ndtri", "log_ndtr", "entr"])
def test_special_functions_far_from_zero(name):
    sizes = [0, 1e-300, 1e-20, 0.009, 0.3, 0.995, 1, 24.9, 25.1, 300, 1e10, torch.inf, torch.nan]
    x = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64)
    function = getattr(torch.special, name)
    ours = compiled(function, x)(x)
    torch.testing.assert_close(ours, function(x), rtol=1e-12, atol=0, equal_nan=True)


def test_zeta_at_its_edges():
    s = torch.tensor([0.5, 1, 1.001, 2, 3.5, 40, 2000], dtype=torch.float64)
    check(torch.special.zeta, (s[:, None], torch.tensor([-2, -1.5, 0, 0.7, 1, 30, 1e6]).double()))
