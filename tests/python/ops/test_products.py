"""Matrix products and distances."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled
from torch import nn, randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_few_rows_read_a_matrix_where_it_lies(dtype):
    def products(x, w):
        return x @ w, F.linear(x[0, :1], w[0].t().contiguous()), x[:, :, :0] @ w[:, :0]

    check(products, (randn(2, 3, 70, dtype=dtype), randn(2, 70, 150, dtype=dtype)))


def test_distances_keep_their_digits_where_points_are_near():
    x = randn(2, 50, 40)
    y = torch.cat([x[0, :20] + 1e-4, randn(25, 40), x[1, :3], torch.zeros(2, 40)])
    x[1, 9], x[1, 10, 0], x[1, 11] = 0, torch.nan, x[1, 11] * 1e15
    for a, b in [(x, y), (x + 1000, y + 1000), (x[:, :1], y[:0])]:
        exact = (a[:, :, None] - b).double().norm(dim=3).float()
        torch.testing.assert_close(
            compiled(torch.cdist, a, b)(a, b), exact, rtol=1e-5, atol=0, equal_nan=True
        )


def test_a_cast_before_a_product_widens_it():
    a = torch.full((3, 8), 300.0).half()
    check(lambda a: (a.float() @ a.float().T, a.to(torch.float32) @ a.to(torch.float32).T), a)


def test_weights_that_are_views_of_one_tensor():
    whole, layers = randn(20, 30), nn.Sequential(nn.Linear(9, 6), nn.Linear(6, 10))
    layers[0].weight, layers[0].bias = map(nn.Parameter, (whole[3:9, 21:], whole[4, 2::5]))
    layers[1].weight = nn.Parameter(whole[1::3, :10][:6].t())
    check(layers, randn(3, 9))


def test_products_of_one_input_with_biases_that_broadcast_differently():
    weights = [randn(6, n) for n in (3, 5, 3, 1)]
    biases = [randn(shape) for shape in [(3,), (3, 5), (3, 1), (1,)]]
    check(lambda x: [(x @ w + b).t() for w, b in zip(weights, biases, strict=True)], randn(3, 6))
