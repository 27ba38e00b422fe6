"""What `verify`, `inspect` and `profile` say of a quantised program."""

import json
from collections import OrderedDict

import flambeau
import pytest
import torch
from support import relative_error
from torch import nn


@pytest.fixture
def network(cli):
    """Leaves m.pt2. The input of `fragile` has a huge channel, which its weights ignore."""
    layers = OrderedDict(
        stem=nn.Conv2d(3, 32, 3),
        body=nn.Conv2d(32, 32, 3),
        norm=nn.BatchNorm2d(32),
        fragile=nn.Conv2d(32, 32, 1),
        last=nn.Conv2d(32, 16, 1),
    )
    module, x = nn.Sequential(layers).eval(), torch.randn(1, 3, 12, 12)
    module.norm.bias[0], module.fragile.weight[:, 0] = 30, 0
    torch.export.save(torch.export.export(module, (x,)), "m.pt2")
    return module, x


def test_verify_gives_the_error_and_the_layer_that_causes_it(network):
    module, x = network
    report = flambeau.verify(module, (x,), quantize="w8a8")
    error = relative_error(flambeau.compile(module, (x,), quantize="w8a8")(x), module(x))
    assert list(report.outputs.values()) == [pytest.approx(error, rel=1e-3)]
    assert next(iter(report.layers)) == "fragile"
    assert set(report.layers) == {"body", "fragile", "last"}

    mended = flambeau.verify(module, (x,), quantize="w8a8", keep="fragile")
    assert max(mended.outputs.values()) < error / 5
    assert set(mended.layers) == {"body", "last"}


def test_the_command_ranks_the_layers_and_raises_no_false_alarm(cli, network):
    text = cli("verify m.pt2 --quantize w8a8")
    assert text.index("fragile") < text.index("last") < text.index("Every value agrees")


def test_inspect_gives_each_weights_format_or_its_reason(cli, network):
    cli("compile m.pt2 --quantize int4 --keep last -o m.flam")
    formats = json.loads(cli("inspect m.flam --json"))["formats"]
    assert {row["weight"]: (row["format"], row["reason"]) for row in formats} == {
        "stem.weight": ("float32", "it has fewer than 16 input channels"),
        "body.weight": ("int4 in blocks of 32", ""),
        "fragile.weight": ("int4 in blocks of 32", ""),
        "last.weight": ("float32", "`keep` names it"),
    }
    assert "fewer than 16 input channels" in cli("inspect m.flam")


@pytest.mark.parametrize(("quantize", "limit"), [("int4", "int16"), ("w8a8", "int8")])
def test_profile_counts_integer_operations(cli, quantize, limit):
    layer, x = nn.Linear(1024, 512), torch.randn(200, 1024)
    torch.export.save(torch.export.export(layer, (x,)), "m.pt2")
    cli(f"compile m.pt2 --quantize {quantize} -o m.flam")
    text = cli("profile m.flam --seconds 0.05")
    ms, _, rate, *_ = next(line for line in text.splitlines() if "contraction" in line).split()
    assert float(ms) * float(rate) * 1e6 == pytest.approx(2 * 200 * 1024 * 512, rel=0.05)
    assert f"GOP/s in {limit}" in text
