"""The Python interface, and its errors."""

import collections
import concurrent.futures
import dataclasses
import subprocess
import sys

import flambeau
import numpy as np
import pytest
import torch
from support import assert_same, compiled, export
from torch import nn, randn, tensor

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Summary:
    total: torch.Tensor


torch.export.register_dataclass(Summary)


class Nested(nn.Module):
    def forward(self, items, factor, *, extra):
        x = items["x"][0] * factor + extra
        return {
            "pair": Pair(x.min(), x.max()),
            "peak": x.max(0),
            "rest": [None, x.shape[0], Summary(x.sum())],
        }


def test_calls_keep_their_nesting():
    x, extra = randn(3), randn(3)
    model = flambeau.compile(Nested(), ({"x": [x]}, 2), {"extra": extra})
    result, y = model(factor=2, extra=extra, items={"x": [x]}), x * 2 + extra
    assert_same((result["pair"].high, result["peak"].indices), (y.max(), y.argmax()))
    assert result["rest"][:2] == [None, 3]
    assert_same(result["rest"][2].total, y.sum())
    for args, message in [
        (({"x": [x]}, 3), "'factor': expected 2, as exported, got 3"),
        (({"y": [x]}, 2), r"'items': expected a dict with the keys \['x'\]"),
        (({"x": [1.0]}, 2), "expected a tensor, got float"),
        (({"x": [x]},), r"expected the arguments \(items, factor, extra=\)"),
    ]:
        with pytest.raises(flambeau.InputError, match=message):
            model(*args, extra=extra)


def test_a_saved_model_runs_on_numpy_without_torch(tmp_path):
    compiled(lambda x: x * 2, randn(2)).save(tmp_path / "m.flam")
    script = """if True:
        import flambeau, numpy, os, sys
        model = flambeau.load("m.flam", threads=1)
        os.remove("m.flam")
        assert model(numpy.float32([1, 9, 3])[::-2]).tolist() == [6, 2]
        assert "torch" not in sys.modules and "flambeau._compiler" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_an_fx_module_compiles():
    module, x = nn.Sequential(nn.Linear(4, 5), nn.GELU()), randn(2, 4)
    assert_same(flambeau.compile(torch.fx.symbolic_trace(module), (x,))(x), module(x))


def test_threads_may_share_a_model():
    model = compiled(lambda x: x @ x, randn(64, 64))
    inputs = [randn(64, 64) for _ in range(32)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(model, inputs)), [x @ x for x in inputs])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (tensor([[0.0]]), "expected dtype int64, got float32"),
        (np.zeros((1, 1), np.uint16), "expected dtype int64, got uint16"),
        (tensor([0]), "expected rank 2.*got rank 1"),
        (tensor([[0, 1]]), "expected axis 1 to have size 1, got 2"),
        (tensor([[5]]), "index out of bounds: expected an index between 0 and 4, got 5"),
        (tensor([[-1]]), "index out of bounds.*got -1"),
    ],
)
def test_a_wrong_input_is_named_and_does_no_harm(bad, message):
    module, good = nn.Embedding(5, 3), tensor([[4]])
    model = flambeau.compile(module, (good,))
    with pytest.raises(flambeau.InputError, match=f"input 'input': {message}"):
        model(bad)
    assert_same(model(good), module(good))


class Unsupported(nn.Module):
    def forward(self, x):
        a = torch.special.airy_ai(x)
        b = torch.special.bessel_y0(x)
        return torch.special.bessel_y1(a + b)


def test_every_obstacle_is_listed_with_its_line():
    with pytest.raises(flambeau.UnsupportedError) as caught:
        flambeau.compile(Unsupported(), (randn(3, 3),))
    assert "3 obstacles" in str(caught.value)
    assert str(caught.value).count("test_api.py:") == 3
    for line in (
        "a = torch.special.airy_ai(x)",
        "b = torch.special.bessel_y0(x)",
        "bessel_y1(a + b)",
    ):
        assert line in str(caught.value)


def test_an_operator_is_not_blamed_for_its_operand():
    with pytest.raises(flambeau.UnsupportedError, match="complex32") as caught:
        compiled(lambda x: (x.chalf() * 2).abs().sum(), randn(4))
    assert str(caught.value).count("cannot compile") == 1


def test_bad_options_are_refused():
    program = export(torch.neg, randn(2))
    for options in {"target": "vax"}, {"precision": "low"}, {"threads": 0}:
        with pytest.raises(flambeau.Error, match=str(*options.values())):
            flambeau.compile(program, **options)
