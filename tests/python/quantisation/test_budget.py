"""`max_error`, and calibration on samples."""

import json
from collections import OrderedDict

import flambeau
import numpy as np
import pytest
import safetensors.torch
import torch
from support import relative_error
from torch import nn


def signal(*shape):
    """Neighbours are alike, as in real data."""
    return torch.randn(shape).cumsum(-1) / shape[-1] ** 0.5


@pytest.fixture
def network():
    """The input of `fragile` has a huge channel, which its weights ignore."""
    layers = OrderedDict(
        first=nn.Linear(256, 512),
        activation=nn.GELU(),
        fragile=nn.Linear(512, 512),
        last=nn.Linear(512, 256),
    )
    module = nn.Sequential(layers).eval()
    module.first.bias[0], module.fragile.weight[:, 0] = 100, 0
    return module


def report_of(model, cli):
    model.save("m.flam")
    report = json.loads(cli("inspect m.flam --json"))
    return report["error"], {row["weight"]: row["format"] for row in report["formats"]}


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("max_error", [1e-6, 0.02, 0.3])
def test_the_error_is_within_the_budget_and_is_recorded(network, rows, max_error, cli, recwarn):
    samples = [(signal(rows, 256),) for _ in range(3)]
    model = flambeau.compile(network, samples[0], max_error=max_error, samples=samples)
    assert not [x for x in recwarn if "noise" in str(x.message)]
    worst = max(relative_error(model(*x), network(*x)) for x in samples)
    recorded, formats = report_of(model, cli)
    assert recorded["max_error"] == max_error
    assert recorded["measured"] <= max_error
    assert recorded["measured"] == pytest.approx(worst, abs=1e-6)
    assert (set(formats.values()) == {"float32"}) == (max_error == 1e-6)
    assert "measured on the samples" in cli("inspect m.flam")
    if max_error == 0.3 and rows == 1:
        assert "normal4" in formats["last.weight"]


def test_a_fragile_layer_gets_a_more_exact_format(network, cli):
    x = signal(200, 256)
    bytes_alone = flambeau.compile(network, (x,), quantize="w8a8")
    assert relative_error(bytes_alone(x), network(x)) > 0.03
    model = flambeau.compile(network, (x,), max_error=0.03, keep="first")
    formats = report_of(model, cli)[1]
    assert formats["first.weight"] == "float32"
    assert formats["fragile.weight"] != "float32"
    assert relative_error(model(x), network(x)) <= 0.03


def test_every_output_counts_and_no_sample_is_written_to():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(32, 64, 1)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, *, shift):
            y = self.layer(x.add_(1))
            return y + self.calls.add_(1), y - shift

    module, x = Two(), signal(1, 32, 20, 20)
    shift = module.layer(x + 1) * 0.99  # The second output is a small difference.
    before = x.clone()
    model = flambeau.compile(module, (x,), {"shift": shift}, max_error=0.02)
    assert torch.equal(x, before)
    for ours, theirs in zip(model(x, shift=shift), module(before, shift=shift), strict=True):
        assert relative_error(ours, theirs) <= 0.02


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_noise_is_warned_of(network, draw):
    with pytest.warns(UserWarning, match="random noise, in the input 'input'"):
        flambeau.compile(network, (draw(4, 256),), max_error=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0}, "positive max_error"),
        ({"max_error": float("nan")}, "positive max_error"),
        ({"max_error": "0.1"}, "to be a number"),
        ({"max_error": 0.1, "quantize": "int8"}, "cannot go with quantize"),
        ({"max_error": 0.1, "samples": []}, "at least one sample"),
        ({"max_error": 0.1, "samples": torch.ones(2, 256)}, "a list of calls"),
        ({"max_error": 0.1, "samples": [torch.ones(2, 255)]}, "input 'input'"),
        ({"max_error": 0.1, "samples": [(1, 2)]}, "sample 0: expected the arguments"),
        ({"samples": [torch.ones(2, 256)]}, "samples are for max_error"),
    ],
)
def test_bad_options_are_refused(network, options, message):
    with pytest.raises(flambeau.InputError, match=message):
        flambeau.compile(network, (signal(2, 256),), **options)


def test_the_command_and_several_methods(network, cli):
    x, y = signal(50, 256), signal(50, 256)
    torch.export.save(torch.export.export(network, (x,)), "m.pt2")
    np.save("x.npy", x)
    safetensors.torch.save_file({"input": y}, "y.safetensors")
    cli("compile m.pt2 -o m.flam --max-error 0.02 --input input=x.npy --inputs y.safetensors")
    assert 0 < relative_error(flambeau.load("m.flam")(y), network(y)) <= 0.02
    assert "needs real inputs" in cli("compile m.pt2 -o m.flam --max-error 0.02", status=1)
    both = flambeau.compile(
        {"a": "m.pt2", "b": "m.pt2"}, max_error=0.02, samples={"a": [x], "b": [y]}
    )
    assert 0 < relative_error(both.b(y), network(y)) <= 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.Linear, lambda *sizes: nn.Conv1d(*sizes, 1)])
def test_samples_calibrate_four_bits(kind, dtype):
    layer, sizes = kind(256, 64).to(dtype), torch.full((256,), 0.05)
    sizes[::50] = 5
    shape = (40, 256) if kind is nn.Linear else (40, 256, 1)
    x, other = ((torch.randn(40, 256) * sizes).view(shape).to(dtype) for _ in range(2))
    plain, calibrated = (
        relative_error(
            flambeau.compile(layer, (x,), quantize="w4a8", samples=samples)(other), layer(other)
        )
        for samples in (None, [x])
    )
    assert calibrated < 0.5 * plain


def test_a_layer_that_no_sample_reaches_stays_exact():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.rare = nn.Linear(256, 256), nn.Linear(256, 256)

        def forward(self, x):
            return torch.cond(x[0, 0] < 50, lambda x: self.usual(x), lambda x: self.rare(x), (x,))

    module, x = Either(), signal(1, 256)
    model = flambeau.compile(module, (x,), max_error=0.3)
    assert relative_error(model(x), module(x)) > 1e-3
    assert relative_error(model(x + 100), module(x + 100)) < 1e-6


def test_methods_still_share_the_weights_that_are_calibrated(network, tmp_path):
    inputs = {"few": signal(1, 256), "many": signal(40, 256)}
    programs = {name: torch.export.export(network, (x,)) for name, x in inputs.items()}
    samples = {name: [x] * 5 for name, x in inputs.items()}
    flambeau.compile(programs, quantize="int4", samples=samples).save(tmp_path / "m.flam")
    assert (tmp_path / "m.flam").stat().st_size < 0.8 * sum(x.numel() for x in network.parameters())
