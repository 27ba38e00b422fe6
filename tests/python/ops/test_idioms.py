"""Ways that deployed models are written, which compilers are known to get wrong."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import check, compiled
from torch import nn, randn
from torch.nn.utils import parametrizations


def test_a_decoder_with_a_causal_mask_and_padded_memory():
    class Decoder(nn.TransformerDecoderLayer):
        def forward(self, x, memory, lengths):
            future = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
            padding = torch.arange(memory.shape[1]) >= lengths[:, None]
            return super().forward(x, memory, future, None, None, padding, tgt_is_causal=True)

    calls = [(randn(2, n, 8), randn(2, 6, 8), torch.tensor([2, 6])) for n in (5, 2, 37)]
    check(Decoder(8, 2, 12, batch_first=True).eval(), *calls, dynamic=True)


def test_causal_attention_whose_queries_and_keys_differ_in_number():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    lengths = (4, 19), (1, 19), (66, 3), (35, 290)
    calls = [(randn(1, 4, n, 8), randn(1, 2, m, 8), randn(1, 2, m, 5)) for n, m in lengths]
    check(attend, *calls, dynamic=True)


def test_spelled_out_attention_with_a_temperature_for_each_head():
    def attend(q, k, v, bias, heat):
        return ((q @ k.mT / 0.41 + bias) * heat).softmax(-1) @ v

    q, k, v = randn(2, 3, 9, 4), randn(2, 1, 9, 4), randn(1, 3, 9, 4)
    check(attend, (q, k, v, randn(9, 1), torch.rand(3, 1, 1)))


def test_softmax_of_a_huge_product():
    def function(x, gain):
        scores = x * gain
        return scores.softmax(1) @ x.t(), (scores - scores.amax(1, keepdim=True)).exp()

    check(function, (randn(7, 21), torch.tensor(5e12)))


def test_parametrised_weights():
    layers = nn.Sequential(
        parametrizations.weight_norm(nn.ConvTranspose1d(4, 6, 4, 2, 1)),
        parametrizations.weight_norm(nn.Conv1d(6, 4, 3, dilation=2, groups=2), dim=2),
        parametrizations.spectral_norm(nn.Conv1d(4, 3, 3)),
        parametrizations.weight_norm(nn.Conv1d(3, 1, 1), dim=None),
    )
    check(layers.eval(), randn(1, 4, 8), randn(1, 4, 21), dynamic=True)


def test_weights_that_are_views_of_one_tensor():
    whole, layers = randn(20, 30), nn.Sequential(nn.Linear(9, 6), nn.Linear(6, 10))
    layers[0].weight, layers[0].bias = map(nn.Parameter, (whole[3:9, 21:], whole[4, 2::5]))
    layers[1].weight = nn.Parameter(whole[1::3, :10][:6].t())
    check(layers, randn(3, 9))


def test_products_of_one_input_with_biases_that_broadcast_differently():
    weights = [randn(6, n) for n in (3, 5, 3, 1)]
    biases = [randn(shape) for shape in [(3,), (3, 5), (3, 1), (1,)]]
    check(lambda x: [(x @ w + b).t() for w, b in zip(weights, biases, strict=True)], randn(3, 6))


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_far_outside_an_image(mode, padding):
    grid = torch.rand(1, 2, 6, 2) * 3 - 1.5
    grid[0, 1, :, 0] = torch.tensor([2e6, 5e9, 1e20]).repeat(2) * torch.tensor([1, -1]).repeat(3)
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, False), (randn(1, 2, 4, 7), grid))


def test_autocast_switched_off_inside_itself():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            rough = x @ x
            with torch.autocast("cpu", enabled=False):
                fine = x @ x.t()
            return rough, fine, rough @ fine

    check(function, randn(5, 5))


def test_a_string_and_none_are_fixed_arguments():
    x = randn(3, 4)
    model = check(lambda x, how, mask: (getattr(x, how)(1), mask), (x, "sum", None))
    for call in (x, "mean", None), (x, "sum", x):
        with pytest.raises(flambeau.InputError, match="as exported"):
            model(*call)


def test_a_float_from_a_condition_on_a_size():
    def function(x):
        n = x.shape[0]
        return x * torch.sym_float(torch.sym_ite(n % 2 == 1, 2, 3)) + n % 4 * 0.25

    check(function, *map(randn, (5, 6, 7, 32)), dynamic=True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.special.airy_ai, "special_airy_ai"),
        (lambda x: torch.linalg.eigvals(x).real, "linalg_eigvals"),
        (lambda x: x.chalf().cfloat(), "complex32"),
        (lambda x: x.to(torch.float8_e8m0fnu).float(), "float8_e8m0fnu"),
        (lambda x: x.cfloat().logcumsumexp(0), "complex64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(function, cause):
    with pytest.raises(flambeau.UnsupportedError, match=cause):
        compiled(function, randn(4, 4))
