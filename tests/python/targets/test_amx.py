"""Code for AMX. Where the processor lacks it, scripts/on-amx-emulator runs it."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import ERRORS, TARGET, Function, assert_same, export, relative_error
from support.language import save_tiny
from torch import nn

on_amx = pytest.mark.skipif("amx" not in TARGET, reason="scripts/on-amx-emulator runs it")

# One product of normal numbers has these errors, relative to its norm.
ROUNDING = {"high": (1e-6, 1e-5), "medium": (1e-3, 4e-3)}

LAYERS = {
    "whole tiles": lambda: (nn.Linear(128, 256), (64, 128)),
    "ragged": lambda: (nn.Linear(301, 150), (149, 301)),
    "whole rows, ragged columns": lambda: (nn.Linear(64, 600), (600, 64)),
    "deep": lambda: (nn.Linear(4096, 80), (70, 4096)),
    "one row": lambda: (nn.Linear(200, 70), (1, 200)),
    "tiny": lambda: (nn.Linear(17, 5), (3, 17)),
    "strided": lambda: (nn.Conv2d(24, 40, 3, 2, 1), (2, 24, 13, 11)),
    "pointwise": lambda: (nn.Conv2d(64, 48, 1), (1, 64, 9, 9)),
    "patches": lambda: (nn.Conv2d(17, 300, 2, 2), (1, 17, 14, 14)),
    "dilated": lambda: (nn.Conv1d(96, 33, 5, dilation=3), (3, 96, 40)),
}


def on_tiles(function, *args, dynamic=False, threads=2, **options):
    program = export(function, *args, dynamic=dynamic)
    return flambeau.compile(program, target=TARGET, threads=threads, **options)


def attend(q, k, v, mask=None, causal=False):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)


@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ("--precision high", "tdpbf16ps"),
        ("--precision medium", "tdpbf16ps"),
        ("--quantize w8a8", "tdpbusd"),
    ],
)
def test_the_policy_decides_whether_tiles_are_used(cli, options, instruction):
    torch.export.save(export(nn.Linear(256, 64), torch.randn(40, 256)), "m.pt2")
    command = "compile m.pt2 --target x86-64-v4-amx --emit asm"
    assert instruction in cli(f"{command} {options}")
    assert "%tmm" not in cli(command)


def test_attention_follows_the_policy_of_matmuls(cli):
    torch.export.save(export(attend, *torch.randn(3, 1, 2, 40, 64)), "m.pt2")
    command = "compile m.pt2 --target x86-64-v4-amx --emit asm --precision"
    assert "tdpbf16ps" in cli(f"{command} matmul=high")
    assert "%tmm" not in cli(f"{command} conv=medium")


@pytest.mark.parametrize(("precision", "uses_tiles"), [("highest", False), ("medium", True)])
def test_a_file_has_code_for_amx_only_if_it_uses_the_tiles(cli, precision, uses_tiles):
    torch.export.save(export(nn.Linear(64, 64), torch.randn(40, 64)), "m.pt2")
    cli(f"compile m.pt2 -o m.flam --target x86-64-v3-amx,x86-64-v3 --precision {precision}")
    assert ("x86-64-v3-amx" in cli("inspect m.flam")) == uses_tiles


def test_host_has_amx_where_the_processor_does_and_a_target_to_fall_back_on(cli):
    torch.export.save(export(nn.Linear(64, 64), torch.randn(40, 64)), "m.pt2")
    cli("compile m.pt2 -o m.flam --precision medium")
    has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    is_capped = "FLAMBEAU_TEST_CPU" in os.environ
    report = cli("inspect m.flam")
    assert ("x86-64-v4-amx" in report and "x86-64-v4-bf16" in report) == (has_amx and not is_capped)


def test_attention_on_products_of_bytes_is_rounded(cli):
    layers = nn.TransformerEncoderLayer(128, 2, 192, batch_first=True)
    torch.export.save(export(layers, torch.randn(2, 37, 128)), "m.pt2")
    command = "compile m.pt2 --target x86-64-v4-amx --emit graph --quantize"
    assert "rounded_attention" in cli(f"{command} w8a8")
    assert "rounded_attention" not in cli(f"{command} w8a8 --keep function.self_attn")
    assert "rounded_attention" not in cli(f"{command} int8")


def test_the_next_target_is_taken_if_linux_refuses(tmp_path):
    layer, x = nn.Linear(64, 48), torch.randn(20, 64)
    model = flambeau.compile(layer, (x,), target="x86-64-v3-amx,x86-64-v3", precision="high")
    model.save(tmp_path / "m.flam")
    torch.save((x, layer(x)), tmp_path / "call.pt")
    # Linux refuses AMX while a signal stack is too small for the tile registers.
    script = """
import ctypes, flambeau, torch
memory = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
x, y = torch.load("call.pt")
torch.testing.assert_close(flambeau.load("m.flam")(x), y, rtol=1e-4, atol=2e-5)
"""
    environment = os.environ | {"LD_PRELOAD": ""}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)


@on_amx
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_error_of_its_precision(name, precision):
    layer, shape = LAYERS[name]()
    layer.bias.zero_()
    x, (least, most) = torch.randn(shape), ROUNDING[precision]
    y = on_tiles(layer, x, precision=precision)(x)
    assert least < relative_error(y, layer.double()(x.double())) < most


@on_amx
@pytest.mark.parametrize("name", LAYERS)
def test_medium_precision_rounds_each_operand_once(name):
    layer, shape = LAYERS[name]()
    x, theirs = torch.randn(shape), copy.deepcopy(layer)
    theirs.weight.copy_(theirs.weight.bfloat16())
    assert_same(on_tiles(layer, x, precision="medium")(x), theirs(x.bfloat16().float()))


@on_amx
@pytest.mark.parametrize("name", LAYERS)
def test_a_bfloat16_layer_needs_no_option(name):
    layer, shape = LAYERS[name]()
    x = torch.randn(shape).bfloat16()
    y = on_tiles(layer.bfloat16(), x)(x)
    assert_same(y, layer.float()(x.float()).bfloat16())


@on_amx
@pytest.mark.parametrize("name", LAYERS)
def test_bytes_give_the_bits_of_the_next_target(name, tmp_path):
    layer, shape = LAYERS[name]()
    x = torch.randn(shape)
    model = flambeau.compile(layer, (x,), target=f"{TARGET},x86-64-v3", quantize="w8a8")
    assert 0 < relative_error(model(x), layer(x)) < 2 * ERRORS["w8a8"]
    model.save(tmp_path / "m.flam")
    x.numpy().tofile(tmp_path / "x")
    script = f"""
import flambeau, numpy
flambeau.load("m.flam")(numpy.fromfile("x", "float32").reshape({shape})).tofile("y")
"""
    environment = os.environ | {"FLAMBEAU_TEST_CPU": "x86-64-v3"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert (tmp_path / "y").read_bytes() == model(x).numpy().tobytes()


@on_amx
def test_layers_of_bytes_quantise_each_others_inputs():
    layers = nn.TransformerEncoderLayer(128, 2, 192, batch_first=True)
    x = torch.randn(2, 37, 128)
    model = on_tiles(layers, x, quantize="w8a8", precision="high")
    assert 0 < relative_error(model(x), layers(x)) < ERRORS["w8a8"]


@on_amx
@pytest.mark.parametrize("options", [{"precision": "high"}, {"quantize": "w8a8"}])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(options):
    layer, x = nn.Linear(200, 300), torch.randn(170, 200)
    whole = on_tiles(layer, x, dynamic=True, threads=1, **options)(x)
    model = on_tiles(layer, x, dynamic=True, threads=16, **options)
    for rows in 1, 2, 3, 16, 17, 33, 170:
        assert torch.equal(model(x[:rows]), whole[:rows])


@on_amx
def test_every_size_of_a_product_may_be_dynamic():
    def operands(m, k, n):
        return torch.randn(2, m, k) / 4, torch.randn(2, k, n) / 4

    model = on_tiles(torch.matmul, *operands(5, 6, 7), dynamic=True, precision="high")
    for sizes in (1, 1, 1), (33, 64, 17), (16, 65, 130), (3, 0, 4), (0, 5, 4):
        a, b = operands(*sizes)
        assert_same(model(a, b), a @ b)


@on_amx
def test_high_precision_keeps_infinities_and_the_largest_floats():
    a, b = torch.eye(6, 40), torch.full((40, 20), 0.5)
    a[0, 0], a[1, 1], a[2, 2] = torch.inf, -torch.inf, torch.nan
    a[3, 3], b[:, 1], b[:, 2] = torch.finfo().max, 0.3, 0
    b[0, 5], b[1, 6], b[0, 7] = torch.inf, torch.inf, -0.3
    b[4, 3], b[5, 4] = torch.inf, -torch.finfo().max
    assert_same(on_tiles(torch.matmul, a, b, precision="high")(a, b), a @ b)


@on_amx
@pytest.mark.parametrize("options", [{"precision": "high"}, {"quantize": "w8a8"}])
def test_experts(options):
    class Experts(nn.Module):
        def forward(self, x, ends):
            return torch._grouped_mm(x, self.matrices, ends)

    experts, x = Experts(), torch.randn(60, 72)
    experts.matrices = nn.Parameter(torch.randn(4, 72, 40))
    ends = torch.tensor([1, 1, 41, 60], dtype=torch.int32)
    chosen = experts.matrices[torch.bucketize(torch.arange(60), ends, right=True)]
    y = flambeau.compile(experts, (x, ends), target=TARGET, **options)(x, ends)
    most = ERRORS["w8a8"] if "quantize" in options else ROUNDING["high"][1]
    assert 1e-6 < relative_error(y, (x[:, None] @ chosen)[:, 0]) < most


@on_amx
@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_the_error_of_its_precision(precision, causal):
    def operands(length):
        return [
            torch.randn(1, *shape) for shape in [(4, length, 40), (2, length, 40), (2, length, 24)]
        ]

    def function(q, k, v):
        return attend(q, k, v, causal=causal)

    sizes = ({2: torch.export.Dim("length", max=512)},) * 3
    program = torch.export.export(Function(function), (*operands(70),), dynamic_shapes=(sizes,))
    model = flambeau.compile(program, target=TARGET, precision=precision)
    least, most = ROUNDING[precision]
    for call in map(operands, (3, 70, 290)):
        assert least < relative_error(model(*call), function(*call)) < 2 * most


@on_amx
def test_attention_skips_masked_keys_and_takes_bfloat16():
    q, k, v = torch.randn(3, 1, 2, 150, 64).bfloat16()
    mask = (torch.arange(150) - 70).abs().lt(30).expand(150, 150).clone()
    mask[3] = False
    expected = attend(q.float(), k.float(), v.float(), mask).bfloat16()
    assert_same(on_tiles(attend, q, k, v, mask)(q, k, v, mask), expected)


@on_amx
def test_attention_takes_a_mask_that_gathers_and_keeps_what_is_not_finite():
    def function(q, k, v, padding, order):
        return attend(q, k, v, padding[:, order][:, None, None])

    q, (k, v) = torch.randn(2, 2, 40, 16), torch.randn(2, 2, 2, 600, 16)
    padding, order = torch.arange(600) < torch.tensor([[300], [590]]), torch.arange(600).flip(0)
    v[1, 0, 599, 3], k[1, 1, 598, 0], q[0, 0, 5, 1] = torch.inf, torch.nan, torch.nan
    call = q, k, v, padding, order
    assert_same(on_tiles(function, *call, precision="high")(*call), function(*call))


@on_amx
@pytest.mark.parametrize("precision", ROUNDING)
def test_one_kernel_gives_a_residual_and_its_rounded_form(precision):
    class Residual(nn.Module):
        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x).tanh()
            return x

    model, x = Residual(), torch.randn(45, 96)
    model.layers = nn.ModuleList(nn.Linear(96, 96) for _ in range(3))
    y = on_tiles(model, x, precision=precision)(x)
    assert 0 < relative_error(y, model.double()(x.double())) < ROUNDING[precision][1]


@on_amx
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_may_use_the_tiles():
    layer, x = nn.Linear(256, 256), torch.randn(64, 256)
    model = on_tiles(layer, x, precision="medium")
    expected = model(x.numpy())
    if (child := os.fork()) == 0:
        os._exit(0 if (model(x.numpy()) == expected).all() else 1)
    assert os.waitpid(child, 0)[1] == 0


@on_amx
def test_a_language_model_takes_a_precision(tmp_path):
    save_tiny(tmp_path, "llama")

    def logits(**options):
        llm = flambeau.llm.compile(tmp_path, **options)
        cache = llm.new_cache(5)
        return torch.as_tensor(llm.forward(cache, {cache.add(): list(range(3, 40))}, every=True))

    assert 1e-6 < relative_error(logits(target=TARGET, precision="high"), logits()) < 1e-4
