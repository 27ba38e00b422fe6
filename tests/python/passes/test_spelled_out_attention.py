"""Attention that a model writes as two matmuls around a softmax."""

import pytest
import torch
from support import check
from torch import randn


def scaled(q, k, v, bias):
    return ((q @ k.mT) / 4 + bias).softmax(-1) @ v


def masked(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    weights = (5 * scores.tanh()).masked_fill(bias > 0.5, -torch.inf).softmax(-1)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))


def with_weights(q, k, v, bias):
    weights = (q @ k.mT + bias).softmax(-1)
    return weights @ v, weights


def along_queries(q, k, v, bias):
    return (q @ k.mT + bias).softmax(-2) @ v


def transposed_scores(q, k, v, bias):
    return ((k @ q.mT).mT + bias).softmax(-1) @ v


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (scaled, True),
        (masked, True),
        (with_weights, False),
        (along_queries, False),
        (transposed_scores, False),
    ],
)
def test_it_is_fused_where_that_changes_nothing(function, is_fused, dynamic):
    q, k, v = torch.randn(2, 3, 21, 16), torch.randn(2, 3, 130, 16), torch.randn(2, 3, 130, 5)
    bias = torch.randn(21, 130)
    bias[3], bias[4], bias[5, 7] = 1, -torch.inf, torch.nan  # These rows give NaN in some forms.
    model = check(function, (q, k, v, bias), dynamic=dynamic)
    assert any(name.startswith("attention") for name in model._native.kernels) == is_fused


def test_spelled_out_attention_with_a_temperature_for_each_head():
    def attend(q, k, v, bias, heat):
        return ((q @ k.mT / 0.41 + bias) * heat).softmax(-1) @ v

    q, k, v = randn(2, 3, 9, 4), randn(2, 1, 9, 4), randn(1, 3, 9, 4)
    check(attend, (q, k, v, randn(9, 1), torch.rand(3, 1, 1)))
