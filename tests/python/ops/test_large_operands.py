"""Operators that change their method with size, at sizes and values that reach each method."""

import json

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import TARGET, assert_same, check, compiled
from torch import nn, randn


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float64], ids=str)
def test_transposes_go_in_tiles(dtype):
    def turn(x, y):
        return x.transpose(0, 2) + y, x.transpose(1, 2).contiguous()

    shapes = [(70, 3, 130), (1, 2, 64), (128, 65, 17)]
    calls = [(torch.randint(99, s).to(dtype), torch.randint(99, s[::-1]).to(dtype)) for s in shapes]
    check(turn, *calls, dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_concatenation_is_cut_into_runs(dynamic):
    def join(a, b, c):
        return torch.cat([a, b, F.pad(c, (3, 40)), a], 1) * 2

    calls = [tuple(randn(3, n) for n in widths) for widths in [(50, 4100, 7), (2, 0, 1)]]
    check(join, *calls[: 1 + dynamic], dynamic=dynamic)


LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    lambda x: x[:1, :, :1].expand_as(x),
    lambda x: x[..., :1].expand_as(x),
    lambda x: x.repeat_interleave(2, 3)[..., ::2],
    lambda x: F.pad(x, (1, 2, 3, 4))[..., 3:-4, 1:-2],
]


@pytest.mark.parametrize("example", LAYOUTS[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_an_input_may_have_any_layout_whatever_the_example_had(example, dtype):
    def data(*shape):
        return torch.randint(50, shape).to(dtype)

    shapes = [(2, 3, 70, 131), (3, 100, 9, 80), (1, 2, 1, 5)]
    calls = [layout(data(*shape)) for shape in shapes for layout in LAYOUTS]
    check(lambda x: (x + 1, x), example(data(*shapes[0])), *calls, dynamic=True)


def test_rows_are_scattered_in_order():
    def scatter(x, rows, places):
        return x.index_add(0, places, rows), x.index_copy(0, places, rows)

    calls = [
        (randn(9, width), randn(count, width), torch.randint(9, (count,)))
        for count, width in [(700, 70), (3, 9000), (0, 3), (4, 1)]
    ]
    check(scatter, *calls, dynamic=True)


def peak_bytes(cli, model):
    model.save("m.flam")
    return json.loads(cli("inspect m.flam --json"))["methods"][0]["call"]["working_bytes"]


def test_a_write_to_a_part_of_an_input_copies_no_more(cli):
    def step(cache, row, place):
        before = cache[:, 5] * 2
        cache[:, 5:7] += row
        cache.index_copy_(1, place, row)
        return before + cache[:, 5]

    cache, row, place = randn(4, 1000, 64), randn(4, 1, 64), torch.tensor([5])
    model = check(step, (cache, row, place), (cache.mT.contiguous().mT, row, place + 1))
    assert peak_bytes(cli, model) < cache.nbytes / 10
    before = cache.clone()
    with pytest.raises(flambeau.InputError, match="out of bounds"):
        model(cache, row, place + 1000)
    assert torch.equal(cache, before)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_in_two_passes(mode):
    def resize(x):
        return F.interpolate(x, (20, 37), mode=mode, antialias=True)

    sizes = [(150, 301), (20, 9), (1, 37)]
    check(resize, *(randn(2, 3, *size) for size in sizes), dynamic=True)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_few_rows_read_a_matrix_where_it_lies(dtype):
    def products(x, w):
        return x @ w, F.linear(x[0, :1], w[0].t().contiguous()), x[:, :, :0] @ w[:, :0]

    check(products, (randn(2, 3, 70, dtype=dtype), randn(2, 70, 150, dtype=dtype)))


@pytest.mark.parametrize("group", [2, 4, 8])
def test_small_groups_of_channels(group):
    layer = nn.Conv2d(40, 40, 3, (1, 2), 1, groups=40 // group)
    x = randn(2, 40, 6, 11)
    x[0, 17, 2, 2] = torch.inf
    check(layer, x, randn(1, 40, 2, 3), dynamic=True)


def test_sampling_many_channels():
    def sample(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    check(
        sample,
        (randn(2, 19, 6, 7), randn(2, 5, 9, 2)),
        (randn(1, 3, 2, 2), randn(1, 2, 2, 2)),
        dynamic=True,
    )


def test_a_depthwise_convolution_of_integers():
    x, weight = torch.randint(9, (1, 4, 5, 5)), torch.randint(9, (4, 1, 3, 3))
    check(lambda x, weight: F.conv2d(x, weight, groups=4), (x, weight))


def test_distances_keep_their_digits_where_points_are_near():
    x = randn(2, 50, 40)
    y = torch.cat([x[0, :20] + 1e-4, randn(25, 40), x[1, :3], torch.zeros(2, 40)])
    x[1, 9], x[1, 10, 0], x[1, 11] = 0, torch.nan, x[1, 11] * 1e15
    for a, b in [(x, y), (x + 1000, y + 1000), (x[:, :1], y[:0])]:
        exact = (a[:, :, None] - b).double().norm(dim=3).float()
        torch.testing.assert_close(
            compiled(torch.cdist, a, b)(a, b), exact, rtol=1e-5, atol=0, equal_nan=True
        )


def test_heads_that_share_keys_with_few_queries():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check(attend, (randn(2, 6, 2, 8), randn(2, 2, 700, 8), randn(2, 2, 700, 5), randn(6, 2, 700)))
