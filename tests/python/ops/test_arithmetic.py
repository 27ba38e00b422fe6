"""Elementwise operators at the edges of each dtype."""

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


def test_half_types_round_after_each_operator():
    x, y = torch.randn(2, 999).bfloat16()
    model = check(lambda x, y: x * y + x, (x, y))
    assert torch.equal(model(x, y), x * y + x)


def test_a_lone_power_does_not_round_its_exponent():
    check(lambda: torch.logspace(4.3, 5, 1, dtype=torch.bfloat16), ())


@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16, torch.float64])
def test_out_gives_the_dtype_to_compute_in(dtype):
    def fill(a, b, c, d, e):
        torch.logspace(4.3, 2, 4, 5.0, out=a)
        torch.linspace(0.7, 4.9, 4, out=b)
        torch.full([4], 1000.1, out=c)
        torch.arange(1, 8, 2, out=d)
        if dtype == torch.float64:
            torch.fft.fftfreq(4, 0.3, out=e)

    ours, theirs = ([torch.zeros(4, dtype=dtype) for _ in range(5)] for _ in range(2))
    compiled(fill, *ours)(*ours)
    fill(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-14, atol=0)


@pytest.mark.parametrize("reduction", [torch.std, torch.var, torch.logsumexp])
def test_a_wide_out_keeps_the_digits_of_a_reduction(reduction):
    x = torch.randn(4, 9).bfloat16()
    out = torch.zeros(4)
    compiled(lambda x, out: reduction(x, 1, out=out), x, out)(x, out)
    torch.testing.assert_close(out, reduction(x.float(), 1))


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
