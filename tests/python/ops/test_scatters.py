"""Operators that write at indices."""

import flambeau
import pytest
import torch
from support import check, compiled, peak_bytes
from torch import randn


def test_rows_are_scattered_in_order():
    def scatter(x, rows, places):
        return x.index_add(0, places, rows), x.index_copy(0, places, rows)

    calls = [
        (randn(9, width), randn(count, width), torch.randint(9, (count,)))
        for count, width in [(700, 70), (3, 9000), (0, 3), (4, 1)]
    ]
    check(scatter, *calls, dynamic=True)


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
