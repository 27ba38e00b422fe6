"""Programs that PyTorch or torchao has quantised, against PyTorch."""

import json

import flambeau
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from support import ERRORS, TARGET, assert_same, check, export, relative_error
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

ops = torch.ops.quantized_decomposed
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def awkward():
    """Ties, values far off the grid, a row of zeros and a constant row."""
    x = (torch.arange(-192, 192) * 0.025).reshape(6, 64)
    x[0, :4], x[1], x[2] = torch.tensor([1e30, -1e30, 1e-30, -0.0]), 0, 0.7
    return x


def formats_in(cli, model):
    model.save("m.flam")
    return {row["format"] for row in json.loads(cli("inspect m.flam --json"))["formats"]}


def by_tensor(x):
    scale, zero = ops.choose_qparams.tensor(x[2:], -128, 127, 1e-7, torch.int8)
    fixed = ops.quantize_per_tensor(x, 0.05, 7, *UINT8)
    chosen = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
    return (
        (fixed, ops.dequantize_per_tensor(fixed, 0.05, 7, *UINT8)),
        (chosen, ops.dequantize_per_tensor.tensor(chosen, scale, zero, *INT8)),
        ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
    )


def by_channel(x):
    scales, zeros = torch.arange(1, 7) * 0.05, torch.arange(6) - 3
    q = ops.quantize_per_channel(x, scales, zeros, 0, *INT8)
    return q, ops.dequantize_per_channel(q, scales, zeros, 0, *INT8)


def by_token(x):
    scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    q = ops.quantize_per_token(x, scales, zeros, *INT8)
    back = ops.dequantize_per_token(q, scales, zeros, *INT8, torch.float32)
    return q, back, scales, zeros


def by_group(x):
    scales, zeros = torch.arange(1, 13).reshape(6, 2) * 0.1, torch.arange(12).reshape(6, 2) - 6
    q = ops.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 32)
    return q, ops.dequantize_per_channel_group(q, scales, zeros, -8, 7, torch.int8, 32, x.dtype)


def faked(x):
    scales, zeros = torch.arange(1, 7) * 0.05, torch.arange(6, dtype=torch.int32)
    wild = torch.cat([x[:, 2:], x[:, :2] / 0], 1)
    return (
        torch.fake_quantize_per_tensor_affine(wild, 0.05, 7, 0, 255),
        torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[3], -32768, 32767),
        torch.fake_quantize_per_channel_affine(x[1:].t(), scales[1:], zeros[1:], 1, -128, 127),
        torch.fake_quantize_per_channel_affine(x[1:], scales[1:], zeros[1:] / 2, 0, 0, 15),
    )


@pytest.mark.parametrize("function", [by_tensor, by_channel, by_token, by_group, faked])
def test_each_operator_rounds_as_pytorch_does(function):
    check(function, awkward(), torch.randn(64, 6).t().contiguous(), torch.zeros(6, 64))


class Between(nn.Module):
    """A layer of bytes, whose input is quantised and dequantised."""

    def __init__(self, product, shape, weights, grid):
        super().__init__()
        self.product, self.weights, self.grid = product, weights, grid
        least, most, dtype = weights
        self.register_buffer("levels", torch.randint(least, most + 1, shape, dtype=dtype))
        self.levels[0], self.levels[1] = least, most
        self.register_buffer("steps", torch.rand(shape[0]) / 4000)
        self.register_buffer("zeros", torch.randint(120, 136, shape[:1]) * (dtype == torch.uint8))

    def forward(self, x):
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *self.grid), *self.grid)
        weight = ops.dequantize_per_channel(self.levels, self.steps, self.zeros, 0, *self.weights)
        return self.product(x, weight)


@pytest.mark.parametrize("targets", [TARGET, "x86-64-v4-vnni,x86-64-v3"], ids=["own", "vnni"])
@pytest.mark.parametrize(
    ("product", "shape", "weight", "weights", "grid"),
    [
        (F.linear, (9, 301), (21, 301), INT8, (0.03, -4, *INT8)),
        (F.linear, (9, 300), (21, 300), INT8, (0.03, 5, -64, 63, torch.int8)),
        (F.linear, (9, 300), (21, 300), (-64, 63, torch.int8), (0.03, 9, *UINT8)),
        (F.linear, (2, 3, 64), (5, 64), UINT8, (0.03, 100, *UINT8)),
        (
            lambda x, w: F.conv2d(x, w, None, 2, 1),
            (2, 3, 9, 9),
            (20, 3, 3, 3),
            INT8,
            (0.03, 9, *UINT8),
        ),
        (lambda x, w: F.conv1d(x, w, padding=2), (2, 18, 9), (20, 18, 3), UINT8, (0.03, 9, *INT8)),
    ],
    ids=[
        "odd_depth",
        "seven_bit_data",
        "seven_bit_weights",
        "zero_points",
        "padded",
        "padded_zero_points",
    ],
)
def test_bytes_are_multiplied_as_bytes(cli, product, shape, weight, weights, grid, targets):
    module, x = Between(product, weight, weights, grid), torch.randn(shape) * 2
    model = check(module, x, torch.full_like(x, 99), torch.full_like(x, -99), target=targets)
    assert formats_in(cli, model) == {"int8, with its own scales"}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_network_from_pt2e(cli, is_dynamic):
    convolution = [nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*convolution, nn.Conv2d(32, 16, 1), nn.Flatten(), nn.Linear(256, 10))
    x, config = torch.randn(2, 3, 8, 8), x86.get_default_x86_inductor_quantization_config
    quantiser = x86.X86InductorQuantizer().set_global(config(is_dynamic=is_dynamic))
    observed = prepare_pt2e(torch.export.export(network.eval(), (x,)).module(), quantiser)
    observed(x)
    module = convert_pt2e(observed)
    torch.export.save(torch.export.export(module, (x,)), "m.pt2")
    cli(f"compile m.pt2 --target {TARGET} -o built.flam")
    model = flambeau.load("built.flam")
    assert_same(model(x), module(x))
    assert formats_in(cli, model) == {"int8, with its own scales"}


def int4(**options):
    return ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), **options)


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (ao.Int8WeightOnlyConfig(), 8),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 8),
        (ao.Int8DynamicActivationInt8WeightConfig(), 8),
        (ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC), 8),
        (int4(), 4),
        (int4(mapping_type=ao.MappingType.ASYMMETRIC), 4),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 4),
    ],
    ids=["w8", "w8_groups", "w8a8", "w8a8_zeros", "w4", "w4_zeros", "w4a8"],
)
def test_a_layer_from_torchao_keeps_its_integers(cli, config, bits):
    layer, x = nn.Sequential(nn.Linear(1024, 512)), torch.randn(2, 7, 1024)
    x[0, 0], x[0, 1] = 0, 2
    ao.quantize_(layer, config)
    program = export(layer, x, dynamic=True)
    model = flambeau.compile(program, target=TARGET)
    assert_same((model(x), model(x[:1, :1])), (layer(x), layer(x[:1, :1])))
    assert f"int{bits}, with its own scales" in formats_in(cli, model)
    assert (
        json.loads(cli("inspect m.flam --json"))["weights"]["bytes"] < 1024 * 512 * (bits + 2.5) / 8
    )

    torch.export.save(flambeau.decompose(program), "m.pt2")
    cli(f"compile m.pt2 --target {TARGET} -o built.flam")
    assert torch.equal(flambeau.load("built.flam")(x), model(x))


def test_quantize_rounds_the_activations_of_such_a_layer_to_int16():
    layer, x = nn.Sequential(nn.Linear(256, 48)), torch.randn(20, 256)
    ao.quantize_(layer, int4())
    y = flambeau.compile(layer, (x,), quantize="int16", target=TARGET)(x)
    assert 1e-6 < relative_error(y, layer(x)) < ERRORS["int16"]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("config", [int4(), ao.Int8DynamicActivationInt8WeightConfig()])
def test_torch_compile_takes_torchaos_weights(config, freeze):
    torch.compiler.reset()
    layer, x = nn.Sequential(nn.Linear(256, 48)), torch.randn(20, 256)
    ao.quantize_(layer, config)
    assert_same(torch.compile(layer, backend="flambeau", options={"freeze": freeze})(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weight_that_is_dequantised_in_a_half_type_keeps_its_rounding(dtype):
    levels, scales = torch.randint(-127, 128, (24, 32), dtype=torch.int8), torch.rand(24, 1) / 99
    check(lambda x: F.linear(x, (levels.float() * scales).to(dtype).float()), torch.randn(3, 32))


def test_affine_operators_take_the_limits_of_float8():
    def function(x):
        kind = torch.float8_e4m3fn
        scale, _ = torch.ops.torchao.choose_qparams_affine(x, "SYMMETRIC", [1, 4], kind)
        return scale, torch.ops.torchao.quantize_affine(
            x, [1, 4], torch.ones(1), torch.zeros(1), kind
        ).float()

    check(function, torch.tensor([[400.0, -3, 999, 17]]))


@pytest.mark.parametrize("is_weight", [False, True])
def test_the_fake_quantisers_of_training_follow_their_switches(is_weight):
    config = torch.ao.quantization.get_default_qat_qconfig("x86")
    module = (config.weight if is_weight else config.activation)()
    module(torch.randn(6, 50))
    for observes, quantises in (1, 1), (0, 1), (1, 0):
        module.observer_enabled[0], module.fake_quant_enabled[0] = observes, quantises
        model = flambeau.compile(module, (torch.randn(6, 50),))
        for x in torch.randn(6, 50) * 3, torch.rand(6, 50):
            assert_same(model(x), module(x))
