"""Kernels that pass their results through the cache, a band of rows at a time."""

import flambeau
import pytest
import torch
from support import TARGET, Function, check
from torch import nn, randn


def inverted_residual(window=3, **depthwise):
    return nn.Sequential(
        nn.Conv2d(8, 72, 1),
        nn.Hardswish(),
        nn.Conv2d(72, 72, window, groups=72, **depthwise),
        nn.ReLU(),
        nn.Conv2d(72, 8, 1),
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp():
    return Residual(nn.LayerNorm(24), nn.Linear(24, 200), nn.GELU(), nn.Linear(200, 24))


def excited():
    return nn.Sequential(
        nn.Conv2d(8, 72, 1),
        Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        nn.Conv2d(72, 8, 1),
    )


IMAGES = [(2, 8, 61, 67), (1, 8, 9, 10), (3, 8, 33, 8)]
CASES = {
    "inverted_residual": (lambda: Residual(inverted_residual(padding=1)), IMAGES),
    "strided": (lambda: inverted_residual(5, stride=2, padding=2), IMAGES),
    "dilated": (lambda: inverted_residual(dilation=3), IMAGES),
    "rows_of_only_padding": (lambda: inverted_residual(padding=20), IMAGES),
    "strides_past_rows": (lambda: inverted_residual(1, stride=2), IMAGES),
    "excited": (excited, IMAGES),
    "mlp": (mlp, [(3, 1999, 24), (2, 2, 24), (5, 31, 24)]),
    "one_tile_in_a_band": (
        lambda: Residual(nn.Linear(4, 6000), nn.ReLU(), nn.Linear(6000, 4)),
        [(48, 4), (5, 4)],
    ),
    "winograd": (lambda: nn.Conv2d(48, 40, 3, padding=1), [(2, 48, 61, 67), (3, 48, 5, 9)]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_chain_gives_pytorchs_answer_with_the_same_bits_on_any_threads(name, dynamic, tmp_path):
    make, shapes = CASES[name]
    calls = [randn(shape) for shape in (shapes if dynamic else shapes[:1])]
    model = check(make(), *calls, dynamic=dynamic)
    assert any("chain" in k for k in model._native.kernels) == (TARGET not in ("cuda", "opencl"))
    model.save(tmp_path / "m.flam")
    for threads in 1, 7:
        other = flambeau.load(tmp_path / "m.flam", threads=threads)
        assert all(torch.equal(model(x), other(x)) for x in calls)
