"""Code for ARM. scripts/check-aarch64 runs it; here alone, it is only compiled."""

import re

import flambeau
import pytest
import torch
from support import TARGET, assert_same, check, export
from support.generators import PROGRAMS, program
from torch import nn

emulated = pytest.mark.skipif(TARGET != "aarch64", reason="scripts/check-aarch64 runs it")


def test_tiles_are_neon_and_stay_in_registers(cli):
    torch.export.save(export(nn.Linear(256, 64), torch.randn(12, 256)), "m.pt2")
    listing = cli("compile m.pt2 --target aarch64 --emit asm")
    blocks = re.split(r"^\.LBB", listing, flags=re.MULTILINE)
    hottest = max(blocks, key=lambda block: block.count("fmla")).partition("\tb.")[0]
    assert len(set(re.findall(r"fmla\s+(v\d+)\.4s", hottest))) == 24
    assert "Spill" not in hottest


@pytest.mark.skipif(TARGET == "aarch64", reason="loading is emulated")
def test_a_file_for_arm_is_refused_here_unless_it_has_both(cli):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    torch.export.save(export(layer, x), "m.pt2")
    cli("compile m.pt2 --target aarch64 -o arm.flam")
    with pytest.raises(flambeau.UnsupportedError, match="compiled for aarch64"):
        flambeau.load("arm.flam")
    cli("compile m.pt2 --target x86-64-v3,aarch64 -o both.flam")
    assert_same(flambeau.load("both.flam")(x), layer(x))


@emulated
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_generator_agrees_with_pytorch(name):
    check(*program(name))


@emulated
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_weights_are_close(quantize):
    layer, x = nn.Linear(96, 70), torch.randn(9, 96)
    model = flambeau.compile(layer, (x,), target="x86-64-v3,aarch64", quantize=quantize)
    torch.testing.assert_close(model(x), layer(x), rtol=0, atol=0.02 if quantize == "int8" else 0.2)
