"""Mixtures of experts, as transformers exports them."""

import json

import flambeau
import pytest
import torch
import transformers
import transformers.integrations.moe
from support import ERRORS, GPU_TARGET, TARGET, assert_same, check, export, relative_error
from torch import nn, randn


class Experts(nn.Module):
    def __init__(self, count, depth, width):
        super().__init__()
        self.weight = nn.Parameter(randn(count, width, depth) / depth**0.5)

    def forward(self, x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, self.weight.mT, ends).relu()


def call(counts, depth, spare=0):
    return randn(sum(counts) + spare, depth), torch.tensor(counts).cumsum(0).int()


COUNTS = [[3, 0, 9, 1], [0, 0, 0, 1], [500, 0, 7, 230], [1, 1, 1, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_groups_of_any_size(target):
    calls = [call(counts, 150) for counts in COUNTS] + [call([2, 0, 1, 0], 150, spare=3)]
    check(Experts(4, 150, 70), *calls, dynamic=True, target=target)


def test_half_weights_and_weights_that_are_inputs():
    x, ends = call(COUNTS[0], 32)
    check(Experts(4, 32, 16).bfloat16(), (x.bfloat16(), ends))
    check(torch.ops.transformers.grouped_mm_fallback, (x, randn(4, 32, 21), ends))
    check(torch._grouped_mm, (x.bfloat16(), randn(4, 32, 16).bfloat16(), ends))


def test_an_expert_that_is_not_chosen_is_not_read():
    module = Experts(4, 20, 20)
    module.weight[1] = torch.nan
    check(module, call(COUNTS[0], 20))


@pytest.mark.parametrize("ends", [[5, 2, 13, 13], [-1, 2, 3, 4], [1, 2, 3, 14]])
def test_offsets_that_are_no_groups(ends):
    x, good = call(COUNTS[0], 8)
    with pytest.raises(flambeau.InputError, match="offsets"):
        check(Experts(4, 8, 8), (x, good))(x, torch.tensor(ends).int())


@pytest.mark.parametrize("scales", [(4, 1, 48), (4, 2, 48)])
def test_experts_that_come_quantised_stay_integers(scales, cli):
    integers, scale = (
        torch.randint(-127, 128, (4, 64, 48), dtype=torch.int8),
        torch.rand(scales) / 99,
    )

    def experts(x, ends):
        weights = integers.float() * scale.repeat_interleave(64 // scales[1], 1)
        return torch._grouped_mm(x, weights, ends)

    inputs = call([3, 0, 9, 1], 64)
    check(experts, inputs)
    torch.export.save(export(experts, *inputs), "m.pt2")
    assert "right = i8_as_f32 panels" in cli("compile m.pt2 --emit graph")


@pytest.mark.parametrize("quantize", ERRORS)
def test_experts_are_quantised_and_a_row_is_the_same_among_others(quantize):
    module, (x, ends) = Experts(4, 200, 70), call(COUNTS[2], 200)
    program = export(module, x, ends, dynamic=True)
    model = flambeau.compile(program, quantize=quantize, target=TARGET)
    y = model(x, ends)
    assert 0 < relative_error(y, module(x, ends)) < ERRORS[quantize]
    assert torch.equal(model(x[500:502], torch.tensor([0, 0, 2, 2]).int()), y[500:502])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_decoder(family, cli):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 48,
        "moe_intermediate_size": 48,
        "head_dim": 16,
    }
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 6, "num_experts": 6, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=50, use_cache=False, **sizes, **counts, **experts
    )
    decoder = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    torch.export.save(export(decoder, torch.randint(50, (2, 9)), dynamic=True), "m.pt2")
    cli(f"compile m.pt2 -o m.flam --target {TARGET}")
    for ids in torch.randint(50, (2, 2)), torch.randint(50, (3, 21)):
        assert_same(flambeau.load("m.flam")(ids).logits, decoder(ids).logits)
    report = json.dumps(json.loads(cli("inspect m.pt2 --json --quantize int8")), indent=0)
    assert 'experts.down_proj",\n"format": "int8' in report
