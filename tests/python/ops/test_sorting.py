"""Sorts, selections and searches, at the sizes and values that reach each method."""

import pytest
import torch
from support import TARGET, assert_same, check, compiled
from torch import inf, nan, randn, tensor


def hostile(*shape):
    """Ties, both zeros, infinities and NaN, among numbers of every magnitude."""
    x = randn(shape) * 10.0 ** torch.randint(-3, 4, shape)
    special = torch.tensor([0.0, -0.0, 1, torch.inf, -torch.inf, torch.nan, -torch.nan, 1e-42])
    return torch.where(torch.rand(shape) < 0.2, special[torch.randint(8, shape)], x)


def rows_to_sort(dtype):
    for shape in [(3, 20), (2, 5), (70, 300), (2, 20011), (9, 9000)]:
        spread = torch.randint(-(2**62), 2**62, shape)
        one_far = torch.randint(5, shape).index_fill(1, torch.tensor([0]), 2**40)
        kinds = [hostile(*shape)] if dtype.is_floating_point else [spread, one_far]
        for x in [*kinds, torch.ones(shape), torch.arange(shape[1]).flip(0).expand(shape)]:
            yield x.to(dtype).contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8], ids=str)
def test_sorts_are_stable_and_selections_agree(dtype):
    def order(x):
        some = (x.shape[1] + 2) // 3
        return (
            x.sort(stable=True),
            x.t().sort(dim=0, descending=True, stable=True),
            [x.topk(1)[0], x.topk(some, largest=False)[0], x.kthvalue(some)[0]],
            [x.median(), x.nanmedian(1)[0]],
        )

    check(order, *rows_to_sort(dtype), dynamic=True)


@pytest.mark.skipif(TARGET in ("cuda", "opencl"), reason="a GPU keeps ties in their order")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_topk_breaks_ties_as_pytorch_does(dtype):
    def choose(x):
        some = (x.shape[1] + 2) // 3
        constant = torch.zeros(4).topk(2)
        return x.topk(2), x.topk(some, largest=False), x.t().topk(x.shape[1], dim=0), constant

    check(choose, *rows_to_sort(dtype), dynamic=True)


def test_a_large_set_is_searched():
    def among(x, members):
        return torch.isin(x, members), torch.isin(x, members, invert=True)

    calls = [(hostile(9, 70), hostile(size)) for size in (500, 1, 0)]
    model = compiled(among, *calls[0], dynamic=True)
    for x, members in calls:
        found = (x[..., None] == members).any(-1)
        assert_same(model(x, members), (found, ~found))


def test_nan_wins_reductions_and_sorts_last():
    x = tensor([[1.0, nan, inf, nan], [2.0, 2.0, -inf, 0.0]])
    check(lambda x: (x.max(1), x.argmin(), x.cummax(1), x.sort(dim=1, stable=True), x.amin(0)), x)
