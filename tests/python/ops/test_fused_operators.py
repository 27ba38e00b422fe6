"""What a strict export makes of PyTorch's own layers, and what decomposing on CUDA gives."""

import flambeau
import pytest
import torch
import torch.nn.functional as F
from support import TARGET, assert_same, check, compiled
from torch import nn, rand, randn

aten = torch.ops.aten


def check_strict(module, operator, *args, **kwargs):
    program = torch.export.export(module.eval(), args, kwargs, strict=True)
    assert operator in str(program.graph)
    model = flambeau.compile(program, target=TARGET)
    assert_same(model(*args, **kwargs), module(*args, **kwargs))


PADDING = torch.arange(9) >= torch.tensor([[9], [3]])
CAUSAL = torch.ones(9, 9).triu(1).bool()


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@pytest.mark.parametrize("masks", [(), (None, PADDING), (CAUSAL,), (CAUSAL, PADDING)])
def test_the_encoder_layer(norm_first, activation, masks):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0, activation, 1e-3, True, norm_first)
    check_strict(layer, "_transformer_encoder_layer_fwd", randn(2, 9, 16), *masks)


@pytest.mark.parametrize(("needs", "averages"), [(False, True), (True, True), (True, False)])
def test_multi_head_attention(needs, averages):
    def function(q, k, *weights):
        call = aten._native_multi_head_attention
        return call(q, k, k, 16, 4, *weights, PADDING, needs, averages, 1)[: 1 + needs]

    weights = randn(48, 16) / 4, randn(48), randn(16, 16) / 4, randn(16)
    check(function, (randn(2, 9, 16), randn(2, 9, 16), *weights))


ATTENTIONS = {
    "efficient": lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, False, 0, True),
    "cudnn": lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, False, 0, True),
    "flash": lambda *x: aten._scaled_dot_product_flash_attention(*x, 0, True),
    "math": lambda *x: aten._scaled_dot_product_attention_math(*x, None, 0, True),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_the_attentions_of_cuda(name):
    call = randn(3, 2, 2, 9, 8).unbind()
    model = compiled(lambda *x: ATTENTIONS[name](*x)[0], *(x.clone() for x in call))
    assert_same(model(*call), F.scaled_dot_product_attention(*call, is_causal=True))


def test_the_lstm_cell_of_cuda():
    cell, (x, h, c) = nn.LSTMCell(4, 4), (randn(3, 4) for _ in range(3))
    call = x @ cell.weight_ih.t(), h @ cell.weight_hh.t(), c, cell.bias_ih + 0, cell.bias_hh + 0
    model = compiled(lambda *x: aten._thnn_fused_lstm_cell(*x)[:2], *call)
    assert_same(model(*call), cell(x, (h, c)))


def test_the_norms_of_cuda():
    def function(x, *rest):
        normal = aten.cudnn_batch_norm(x, *rest, False, 0.1, 0.01)[0]
        return normal, aten._fused_rms_norm(x, [3], rest[0], None)[0]

    x, scale, shift, mean, variance = randn(2, 3, 3, 3), *(rand(3) for _ in range(4))
    call = x, scale, shift, mean, variance
    expected = F.batch_norm(x, mean, variance, scale, shift, eps=0.01), F.rms_norm(x, [3], scale)
    assert_same(compiled(function, *call)(*call), expected)


def test_an_assertion_on_every_element():
    def function(x):
        torch._check_tensor_all(x > 0)
        return x.log(), (x > 2)._is_any_true()

    model = check(function, rand(5) + 1)
    with pytest.raises(flambeau.InputError):
        model(-rand(5))
