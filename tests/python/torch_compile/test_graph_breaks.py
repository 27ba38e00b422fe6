"""The code after a graph break sees the strides and the views that eager PyTorch gives it."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch import randn
from torch._dynamo import graph_break
from torch.utils.checkpoint import checkpoint


def heads(x):
    split = x.view(1, 4, 2, 3).transpose(1, 2)
    return F.scaled_dot_product_attention(split, split, split)


def thirds(x):
    return (x * 2).chunk(3, -1)


@torch.compiler.allow_in_graph
def even_and_odd_rows(x):
    return (y := x * 2)[::2], y[1::2]


RESULTS = {
    "transposed": lambda x: [(x * 2).t()],
    "every second column": lambda x: [(x * 2)[:, 1::2]],
    "expanded": lambda x: [(x[:1] * 2).expand(3, 6)],
    "windows": lambda x: [(x * 2).unfold(1, 3, 1)],
    "attention": lambda x: [heads(x)],
    "chunks": lambda x: list((x * 2).t().chunk(2, -1)),
    "parts of a spectrum": lambda x: [(z := torch.fft.rfft(x)).real, z.imag, z],
    "parts of a lazy conjugate": lambda x: [z := torch.fft.ifft(x), z.imag],
    "chunks of one node": lambda x: list(checkpoint(thirds, x, use_reentrant=False)),
    "rows of one node": lambda x: list(even_and_odd_rows(x)),
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_results_have_eagers_strides_and_share_what_they_share_there(name, dynamic):
    x = randn(4, 6)
    ours = torch.compile(RESULTS[name], backend="flambeau", dynamic=dynamic)(x)
    theirs = RESULTS[name](x)
    assert [y.stride()[1:] for y in ours] == [y.stride()[1:] for y in theirs]
    for first, *_ in ours, theirs:
        first[(0,) * (first.ndim - 1) + (1,)] = 7
    assert_same(ours, theirs)


def test_writes_after_a_break_reach_what_they_reach_in_eager():
    def function(x):
        turned, (q, k) = (x * 2).t(), (x * 3).chunk(2, -1)
        graph_break()
        return turned.contiguous().add_(1), turned + 0, q.mul_(0.5) @ k.T

    x = randn(3, 8)
    assert_same(torch.compile(function, backend="flambeau")(x), function(x))


def test_a_write_to_one_row_of_an_expanded_tensor_reaches_them_all():
    def function(x):
        rows = (x * 2).expand(3, 4)
        graph_break()
        rows[0].add_(1)
        return rows

    x = randn(1, 4)
    assert_same(torch.compile(function, backend="flambeau")(x), function(x))
