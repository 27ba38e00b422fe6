"""Scaled dot-product attention: masks, GQA, and keys that a mask hides."""

import pytest
import torch
import torch.nn.functional as F
from support import check
from torch import inf, nan, nn, randn, tensor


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


def test_heads_that_share_keys_with_few_queries():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check(attend, (randn(2, 6, 2, 8), randn(2, 2, 700, 8), randn(2, 2, 700, 5), randn(6, 2, 700)))


def test_keys_of_no_width_weigh_the_values_equally():
    check(F.scaled_dot_product_attention, (randn(1, 2, 5, 0), randn(1, 2, 9, 0), randn(1, 2, 9, 4)))


def test_a_query_that_sees_no_key_gives_zeros():
    mask = tensor([[True, False, True], [False, False, False]])
    inputs = torch.randn(1, 2, 2, 8), torch.randn(1, 2, 3, 8), mask
    check(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), inputs)


def padding(queries, keys):
    return torch.arange(keys) < torch.tensor([keys - 70, 0, 3, keys])[:, None, None, None]


def window(queries, keys):
    return (torch.arange(queries)[:, None] * 3 - torch.arange(keys)).abs() < 20


def library(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def filled(q, k, v, mask):
    return (q @ k.mT / 4).masked_fill(~mask, -inf).softmax(-1) @ v


def added(q, k, v, mask):
    return (q @ k.mT / 4 + torch.where(mask, 0, -inf)).softmax(-1) @ v


@pytest.mark.parametrize("mask", [padding, window, lambda *sizes: padding(*sizes).flip(-1)])
@pytest.mark.parametrize("attend", [library, filled, added])
def test_hidden_keys_change_nothing(attend, mask):
    def call(queries, keys):
        return randn(4, 2, queries, 16), *randn(2, 4, 2, keys, 16), mask(queries, keys)

    check(attend, call(70, 261), call(9, 123), dynamic=True)


@pytest.mark.parametrize("attend", [filled, added])
def test_a_hidden_key_that_is_not_finite_still_spoils_the_result(attend):
    calls = []
    for operand, value in (1, nan), (1, inf), (2, nan), (2, -inf), (1, 3e38):
        tensors = randn(3, 4, 2, 200, 16)
        tensors[0] = tensors[0].abs() + 1
        tensors[operand, 0, 1, 190] = value
        calls.append((*tensors, padding(200, 200)))
    check(attend, *calls)
