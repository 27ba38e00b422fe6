"""Code for ARM. scripts/check-aarch64 runs it; here alone, it is only compiled."""

import re

import flambeau
import pytest
import torch
from support import ERRORS, TARGET, assert_same, check, export, relative_error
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


@pytest.mark.parametrize(
    ("target", "instruction"), [("aarch64-dotprod", "sdot"), ("aarch64-i8mm", "smmla")]
)
def test_bytes_are_multiplied_by_the_targets_instruction(cli, target, instruction):
    torch.export.save(export(nn.Linear(256, 64), torch.randn(12, 256)), "m.pt2")
    assert instruction in cli(f"compile m.pt2 --target {target} --quantize w8a8 --emit asm")


@emulated
@pytest.mark.parametrize(
    ("target", "quantize"),
    [("aarch64", q) for q in ERRORS] + [("aarch64-dotprod", "w8a8"), ("aarch64-i8mm", "w8a8")],
)
def test_quantised_layers_are_close(target, quantize):
    layers = nn.Sequential(nn.Conv1d(96, 70, 3), nn.ReLU(), nn.Linear(33, 20))
    x = torch.randn(3, 96, 35)
    model = flambeau.compile(layers, (x,), target=f"{target},x86-64-v3", quantize=quantize)
    assert 0 < relative_error(model(x), layers(x)) < 2 * ERRORS[quantize]
