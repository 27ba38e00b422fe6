"""The option `quantize`, on ordinary and on awkward layers."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import ERRORS, GPU_TARGET, TARGET, Function, assert_same, relative_error
from torch import nn
from torch.export import Dim

each_form = pytest.mark.parametrize("quantize", ERRORS)


def quantised(module, x, quantize, **options):
    return flambeau.compile(
        module, (x,), None, [{0: Dim.AUTO}], quantize=quantize, target=TARGET, **options
    )


def size_of(model, folder):
    model.save(folder / "m.flam")
    return (folder / "m.flam").stat().st_size


@each_form
@pytest.mark.skipif(TARGET == GPU_TARGET, reason="a GPU has another kernel for a few rows")
def test_a_row_has_the_same_bits_alone_and_in_a_batch(quantize):
    layers = nn.Sequential(nn.LayerNorm(97), nn.Linear(97, 70), nn.GELU(), nn.Linear(70, 5))
    x = torch.randn(97, 131).t()
    model = quantised(layers, x, quantize)
    assert 0 < relative_error(model(x), layers(x)) < 2 * ERRORS[quantize]
    for rows in range(10):
        assert torch.equal(model(x[:rows]), model(x)[:rows])


@each_form
def test_rows_and_filters_of_any_magnitude_keep_their_precision(quantize):
    layer, x = nn.Linear(200, 64, bias=False), torch.randn(6, 200)
    model = quantised(layer, x, quantize)
    x[1], x[2, 7] = 3, 300
    for scale in (1e-30, 1e-7, 1e7, 1e36):
        for ours, theirs in zip(model(x * scale), layer(x * scale), strict=True):
            assert relative_error(ours, theirs) < 2 * ERRORS[quantize]
    assert not model(torch.zeros(2, 200)).any()

    layer.weight.mul_(torch.tensor([0, 1e-30, 1, 1e30]).repeat_interleave(16)[:, None])
    ours, theirs = quantised(layer, x, quantize)(x).split(16, 1), layer(x).split(16, 1)
    assert not ours[0].any()
    assert max(map(relative_error, ours[1:], theirs[1:])) < 2 * ERRORS[quantize]


@each_form
def test_constant_rows_and_weights_overflow_no_sum(quantize):
    layer, x = nn.Linear(4096, 16, bias=False), torch.tensor([[1.0], [-1.0]]).expand(2, 4096)
    layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(8)[:, None])
    assert relative_error(quantised(layer, x, quantize)(x), layer(x)) < ERRORS[quantize]


@each_form
def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(quantize):
    layer, x = nn.Linear(64, 48), torch.randn(4, 64)
    model = quantised(layer, x, quantize)
    clean = model(x)
    x[0, 3], x[2, 60] = torch.nan, -torch.inf
    assert model(x)[::2].isnan().all()
    assert torch.equal(model(x)[1::2], clean[1::2])


@pytest.mark.parametrize("quantize", ["int8", "w8a8"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(17, 33, 5, stride=2, padding=3), (2, 17, 20)),
        (nn.Conv2d(150, 20, (1, 3), dilation=2, padding=(0, 2)), (2, 150, 3, 7)),
        (nn.Conv3d(32, 32, 2, groups=2), (2, 32, 3, 3, 4)),
        (nn.Linear(16, 1), (40, 16)),
        (nn.Linear(100, 24).bfloat16(), (2, 3, 100)),
    ],
    ids=["strided", "dilated", "grouped", "one_column", "bfloat16"],
)
def test_each_kind_of_layer_is_quantised(layer, shape, quantize):
    x = torch.randn(shape, dtype=layer.weight.dtype)
    y = quantised(layer, x, quantize)(x)
    assert y.dtype == x.dtype
    assert 1e-4 < relative_error(y, layer(x)) < 1.5 * ERRORS[quantize]


@pytest.mark.parametrize("quantize", ["int16", "int8"])
def test_a_large_convolution_keeps_each_pixels_precision(quantize):
    layer, x = nn.Conv2d(40, 20, 3, padding=1, bias=False), torch.randn(2, 40, 33, 30)
    x[0, :, :9], x[0, :, 20, 20], x[1, :, 5:16] = 0, x[0, :, 20, 20] * 1e6, 1
    ours, theirs = quantised(layer, x, quantize)(x), layer(x)
    assert ((ours - theirs).norm(dim=1) <= 3 * ERRORS[quantize] * theirs.norm(dim=1)).all()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("depth", "width"), [(0, 5), (1, 5), (32, 0)])
def test_a_layer_of_almost_nothing_is_exact(depth, width):
    layer, x = nn.Linear(depth, width), torch.randn(3, depth)
    assert_same(quantised(layer, x, "w8a8")(x), layer(x))


@pytest.mark.parametrize("quantize", ["int8", "w8a8"])
def test_convolutions_of_bytes_make_a_small_file(quantize, tmp_path):
    layers = nn.Sequential(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256), nn.Conv2d(256, 512, 3))
    floats = sum(4 * weight.numel() for weight in layers.parameters())
    model = quantised(layers.eval(), torch.randn(2, 256, 14, 14), quantize)
    assert size_of(model, tmp_path) < 0.3 * floats


def test_a_tied_embedding_is_stored_once_in_eight_bits(tmp_path):
    module = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 4000, bias=False))
    module[1].weight, ids = module[0].weight, torch.tensor([3999, 0, 17])
    model = flambeau.compile(module, (ids,), quantize="int4")
    assert 4000 * 64 < size_of(model, tmp_path) < 4000 * 64 * 1.3
    assert relative_error(model(ids), module(ids)) < 2 * ERRORS["int8"]


@pytest.mark.parametrize("dtype", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_a_float8_weight_with_a_nan_is_left_alone(dtype):
    class Narrow(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.float())

    layer, x = Narrow(64, 48), torch.randn(9, 64)
    layer.weight[7, 0] = torch.nan
    layer.weight = nn.Parameter(layer.weight.to(getattr(torch, f"float8_{dtype}")))
    assert_same(flambeau.compile(layer, (x,), quantize="int8")(x), layer(x))


def test_a_weight_that_is_not_finite_is_left_alone():
    layer, x = nn.Linear(64, 48), torch.randn(9, 64)
    layer.weight[3, 5], layer.weight[7, 0] = torch.inf, torch.nan
    assert_same(flambeau.compile(layer, (x,), quantize="int8")(x), layer(x))


@pytest.mark.parametrize(
    "look_up", [lambda table, i: table[i], lambda table, i: F.embedding(i, table)]
)
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min, None], ids=["inf", "min", "sines"])
def test_a_table_that_is_no_learned_embedding_is_left_alone(look_up, fill):
    class Table(nn.Module):
        def forward(self, positions):
            return look_up(self.table, positions)

    module, positions, sines = Table(), torch.tensor([3, 700]), torch.randn(1024, 1024).sin()
    module.register_buffer("table", sines if fill is None else torch.full_like(sines, fill).triu(1))
    model = flambeau.compile(module, (positions,), quantize="int8")
    assert torch.equal(model(positions), module(positions))


def test_modules_that_are_kept_stay_exact():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.exact = nn.ModuleList([nn.Linear(64, 32), nn.Linear(64, 32)])
            self.rough = nn.Linear(64, 32)

        def forward(self, x):
            return self.exact[0](x), self.exact[1](x), self.rough(x)

    module, x = Heads(), torch.randn(5, 64)
    for keep in ("exact", ["*.0", "exact.1"]):
        ours = quantised(module, x, "int4", keep=keep)(x)
        assert_same(ours[:2], module(x)[:2])
        assert relative_error(ours[2], module(x)[2]) > 1e-2
    with pytest.raises(flambeau.InputError, match=r"'exact.2' of `keep` matches no module.*rough"):
        quantised(module, x, "int4", keep="exact.2")


def test_an_unknown_form_is_refused_with_the_known_ones():
    with pytest.raises(flambeau.UnsupportedError, match="int16, int8, int4, w8a8, w4a8"):
        quantised(nn.Linear(4, 4), torch.randn(2, 4), "int3")


def test_torch_compile_takes_the_option():
    layer, x = nn.Linear(64, 48), torch.randn(9, 64)
    model = torch.compile(layer, backend="flambeau", options={"quantize": "w8a8"})
    assert torch.equal(model(x), flambeau.compile(layer, (x,), quantize="w8a8")(x))


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_bank_of_filters_and_the_spectrum_that_it_multiplies_are_not_rounded(is_parameter):
    bank = (1 - (torch.arange(200)[:, None] - torch.arange(40) * 5).abs() / 5).clamp_min(0)
    module = Function(lambda power: (power @ module.bank).log10())
    if is_parameter:
        module.bank = nn.Parameter(bank, requires_grad=False)
    else:
        module.register_buffer("bank", bank)
    power = torch.logspace(0, -12, 200).repeat(3, 1)
    assert_same(flambeau.compile(module, (power,), quantize="int16")(power), module(power))
