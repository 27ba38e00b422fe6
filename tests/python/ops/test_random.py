"""Random operators: their distributions against PyTorch's, and what a seed fixes."""

import copy
import pickle

import flambeau
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import GPU_TARGET, TARGET, check, compiled, export
from torch import nn, ones, zeros

N = 40_000
WEIGHTS = torch.tensor([0, 1, 5, 0, 2.5, 0.25, 0])


def distance(a, b):
    """Kolmogorov and Smirnov's statistic for two samples."""
    a, b = a.flatten().double().sort()[0], b.flatten().double().sort()[0]
    points = torch.cat([a, b])
    below = [torch.searchsorted(x, points, right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max().item()


def attend(x):
    q = x.view(-1, 2, 4, 5)
    return F.scaled_dot_product_attention(q, q, q + 1, dropout_p=0.4, is_causal=True)[..., 0]


SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand of bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "rand of float64": lambda x: torch.rand_like(x.double()),
    "uniform_": lambda x: x.clone().uniform_(-3, 5),
    "randn": lambda x: torch.randn(x.shape),
    "randn of float16": lambda x: torch.randn_like(x.half()),
    "randn of complex": lambda x: torch.view_as_real(torch.randn_like(x, dtype=torch.cdouble)),
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal of tensors": lambda x: torch.normal(x * 2, x / 4),
    "normal of numbers": lambda x: torch.normal(1, 2, x.shape),
    "randint": lambda x: torch.randint(-3, 8, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "random_": lambda x: x.to(torch.int16).random_(),
    "randint of a wide range": lambda x: torch.randint(-(2**63), 2**63 - 1, x.shape),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.bool().bernoulli_(),
    "bernoulli_ of a tensor": lambda x: x.int().bernoulli_(x * 0.9),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "multinomial": lambda x: torch.multinomial(x[:7] * WEIGHTS, N, replacement=True),
    "its second without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 1],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS, hard=True).argmax(1),
    "dropout": lambda x: F.dropout(x, 0.75),
    "dropout in place": lambda x: (y := x + 1, F.dropout(y, 0.5, inplace=True))[0],
    "dropout2d": lambda x: F.dropout2d(x.view(-1, 2, 1, 1).expand(-1, 2, 2, 2), 0.5).sum((2, 3)),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.25, training=True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: attend(x.repeat(5)).round(decimals=3),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_distribution_is_pytorchs(name):
    x = ones(N)
    ours, theirs = compiled(SAMPLERS[name], x).session(seed=1)(x), SAMPLERS[name](x)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert distance(ours, theirs) < 0.016  # Chance exceeds this once in 10,000 times.


def philox(counter, key):
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        words = second >> 32 ^ counter[1] ^ key[0], second, first >> 32 ^ counter[3] ^ key[1], first
        counter = [word % 2**32 for word in words]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@pytest.mark.parametrize("target", [TARGET, GPU_TARGET])
def test_the_bits_are_philoxs(target):
    assert philox([0] * 4, [0] * 2)[:2] == [0x6627E8D5, 0xE169C58D]  # As its authors publish.
    model = compiled(lambda x: torch.randint(2**32, x.shape), ones(40), target=target)
    session = model.session(seed=7 + (9 << 32))
    for draw in range(2):
        assert session(ones(40)).tolist() == [philox([i, 0, draw, 0], [7, 9])[0] for i in range(40)]


def noisy(x):
    return torch.randn_like(x) + torch.rand_like(x), torch.randperm(x.shape[0])


def test_a_seed_fixes_the_bits_at_any_thread_count():
    x = ones(300_000)
    models = [flambeau.compile(export(noisy, x), target=TARGET, threads=n) for n in (1, 2, 7)]
    first, *others = [model.session(seed=3)(x) for model in models]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    assert torch.equal(first[1].sort()[0], torch.arange(len(x)))
    assert not torch.equal(first[0], models[0].session(seed=4)(x)[0])


def test_calls_go_on_from_each_other_until_a_reset():
    x = ones(9)
    model = compiled(lambda x: torch.bernoulli(x / 2) + torch.rand_like(x), x)
    session = model.session(seed=0)
    first = session(x)
    with pytest.raises(flambeau.InputError, match="between 0 and 1"):
        session(x * 3)
    copies = [pickle.loads(pickle.dumps(session)), copy.deepcopy(session)]
    second = session(x)
    assert not torch.equal(first, second)
    assert all(torch.equal(each(x), second) for each in copies)
    session.reset()
    assert torch.equal(torch.stack([session(x), session(x)]), torch.stack([first, second]))
    assert not torch.equal(model(x), model(x))
    assert not torch.equal(model.session()(x), model.session()(x))
    for bad in -1, 2**64, 1.5, "7":
        with pytest.raises(flambeau.InputError, match="expected a seed"):
            model.session(seed=bad)


def test_a_draw_is_never_merged_folded_or_made_twice():
    def function(x):
        a, b = torch.rand(2000), torch.rand(2000)
        steps = torch._higher_order_ops.scan(lambda c, _: (c + 0, torch.rand_like(c)), a, x)[1]
        return a, b, a.flip(0) * 2, steps

    session = compiled(function, ones(3)).session(seed=0)
    a, b, doubled, steps = session(ones(3))
    assert torch.equal(a * 2, doubled.flip(0))
    others = torch.stack([a, b, *steps, session(ones(3))[0], a.roll(1)])
    assert (torch.corrcoef(others) - torch.eye(7)).abs().max() < 0.1


def test_certain_outcomes_and_empty_tensors():
    def function(x):
        kept = (
            F.dropout(x, 1.0),
            F.dropout(x, 0.0),
            torch.bernoulli(x),
            torch.randint(4, 5, x.shape),
        )
        return kept, torch.normal(x, x * 0), torch.multinomial(x[:4], 1), torch.randn(0, 3)

    check(function, torch.tensor([0.0, 0, 1, 0, 1]))


@pytest.mark.parametrize("weights", [[0.0, 0], [1, -1.0], [1, torch.nan], [1, torch.inf]])
def test_weights_that_are_no_distribution(weights):
    with pytest.raises(flambeau.InputError, match="probabilities"):
        compiled(lambda x: torch.multinomial(x, 1), ones(2))(torch.tensor(weights))


def test_dropout_in_place_leaves_an_input_alone_outside_training():
    x = ones(3)
    model = flambeau.compile(nn.Dropout(inplace=True).eval(), (x,))
    assert torch.equal(model(ones(1).expand(3)), x)


def test_dropout_between_recurrent_layers():
    module, x = nn.GRU(2, 3, 2, dropout=0.5), ones(1, N, 2)
    ours = flambeau.compile(module, (x,), target=TARGET).session(seed=0)(x)[0]
    assert distance(ours.round(decimals=3), module(x)[0].round(decimals=3)) < 0.016


def test_the_command_line_takes_a_seed_and_verify_is_not_misled(cli):
    x = zeros(5)
    program = export(noisy, x)
    torch.export.save(program, "m.pt2")
    safetensors.torch.save_file({"args_0": x}, "in.safetensors")
    cli("compile m.pt2 -o m.flam")
    cli("run m.flam --inputs in.safetensors -o out.safetensors --seed 5")
    result = safetensors.torch.load_file("out.safetensors")["output_0"]
    assert torch.equal(result, flambeau.load("m.flam").session(seed=5)(x)[0])
    cli("run m.flam --inputs in.safetensors -o out.safetensors --seed -5", status=2)
    assert "agrees" in cli("verify m.pt2")
    assert flambeau.verify(export(lambda x: noisy(x + 1), x), (x,)) is None
