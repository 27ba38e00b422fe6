"""Transposes, concatenations and inputs in any memory layout."""

import pytest
import torch
import torch.nn.functional as F
from support import check
from torch import randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float64], ids=str)
def test_transposes_go_in_tiles(dtype):
    def turn(x, y):
        padded = F.pad(x.transpose(1, 2), (2, 30, 3, 1), value=7).contiguous()
        return x.transpose(0, 2) + y, x.transpose(1, 2).contiguous(), padded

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


def test_fold_sums_overlapping_windows():
    check(lambda x: F.fold(x, (5, 6), (2, 3), padding=1, stride=(1, 2)), torch.randn(2, 12, 18))
