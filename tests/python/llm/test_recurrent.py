"""Models with recurrent layers: against transformers, and in the engine."""

from types import SimpleNamespace

import flambeau
import numpy as np
import pytest
import torch
from support import GPU_TARGET, TARGET
from support.language import DELTA, LATENT, greedy, logits_of, random_ids, save_tiny

FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    # It has no attention at all.
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 2, "chunk_size": 32},
    # Its 160 channels are two and a half blocks of the state.
    "jamba": {"hidden_size": 80, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"use_mamba_kernels": False},
    "kimi_linear": {**LATENT, "layer_types": DELTA["layer_types"], "first_k_dense_replace": 2}
    | {"linear_head_dim": 16, "linear_num_heads": 4, "num_experts": 2, "num_experts_per_token": 1},
}
EXACT = {"stop_tokens": [], "logprobs": 2}
# Of the convolution over its queries, keys and values, and of its four heads.
STATE_BYTES = 4 * (3 * (2 * 2 * 64 + 4 * 80) + 4 * 64 * 80)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder, file = tmp_path_factory.mktemp("hybrid"), tmp_path_factory.mktemp("saved") / "m.flam"
    model = save_tiny(
        folder, "qwen3_5_text", **DELTA | {"linear_key_head_dim": 64, "linear_value_head_dim": 80}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(file.with_name("cache")))
        flambeau.llm.compile(folder).save(file)
    return SimpleNamespace(model=model, folder=folder, file=file)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_transformers_logits(family, tmp_path):
    model = save_tiny(tmp_path, family, **FAMILIES[family])
    llm, prompts = flambeau.llm.compile(tmp_path, target=TARGET), random_ids(70, 1, 2, 33)
    expected = model(torch.tensor(prompts[:1])).logits[0]
    torch.testing.assert_close(logits_of(llm, prompts[0]), expected, rtol=1e-4, atol=1e-4)
    replies = llm.generate(prompts, 9, prefill_chunk=21, **EXACT)
    assert [x.tokens for x in replies] == [greedy(model, prompt, 9) for prompt in prompts]
    if TARGET != GPU_TARGET:
        assert replies == [llm.generate(prompt, 9, **EXACT) for prompt in prompts]
    assert llm.statistics()["reused_tokens"] > 0 or TARGET == GPU_TARGET


def test_later_turns_and_edits_resume_from_snapshots(hybrid):
    llm, (first, question, edit) = flambeau.llm.load(hybrid.file), random_ids(300, 20, 30)

    def reused_by(prompt):
        before = llm.statistics()["reused_tokens"]
        reply = llm.generate(prompt, 40, **EXACT)
        assert reply == flambeau.llm.load(hybrid.file).generate(prompt, 40, **EXACT)
        return reply.tokens, llm.statistics()["reused_tokens"] - before

    reply, _ = reused_by(first)
    assert reply == greedy(hybrid.model, first, 40)
    assert reused_by(first)[1] == 288
    assert reused_by(first + reply + question)[1] == 336
    assert reused_by(first[:-4] + question)[1] == 288  # As when a template drops its last tokens.
    assert reused_by(first[:200] + edit)[1] == 128
    assert reused_by(first[:200] + question)[1] == 192  # Where the last two parted.
    assert llm.statistics()["drafted_tokens"] == 0


@pytest.mark.parametrize("states", [2, 5, 9])
def test_a_tight_cache_changes_no_reply(hybrid, states):
    (shared,), rng = random_ids(140), np.random.default_rng(states)
    prompts = [shared[: rng.integers(1, 140)] + own for own in random_ids(*range(1, 50, 6))]
    roomy = flambeau.llm.load(hybrid.file)
    expected = [roomy.generate(prompt, 30, cache_salt=str(prompt), **EXACT) for prompt in prompts]
    llm = flambeau.llm.load(hybrid.file, cache_bytes=2 * states * STATE_BYTES)  # They get half.
    for chunk in 512, 37:
        assert llm.generate(prompts, 30, prefill_chunk=chunk, **EXACT) == expected
    now = llm.statistics()
    assert now["free_pages"] + now["prefix_pages"] == now["pages"]


def test_a_sequence_forks_but_does_not_roll_back(hybrid):
    llm, (start, one, other) = flambeau.llm.load(hybrid.file), random_ids(21, 5, 19)
    cache = llm.new_cache(8, sequences=2)
    first = cache.add()
    llm.forward(cache, {first: start})
    second = cache.fork(first)
    with pytest.raises(flambeau.InputError, match="cannot be rolled back"):
        cache.roll_back(first, 1)
    with pytest.raises(flambeau.Error):  # A step that fails leaves the states as they were.
        llm.forward(cache, {first: one, second: [10**6]})
    ours = llm.forward(cache, {first: one, second: other})
    assert np.array_equal(ours, [logits_of(llm, start + x)[-1] for x in (one, other)])


def test_beams_fork_the_states(hybrid):
    llm, (prompt,) = flambeau.llm.load(hybrid.file), random_ids(30)
    assert llm.generate(prompt, 20, num_beams=3) == greedy(hybrid.model, prompt, 20, num_beams=3)


def test_a_quantised_hybrid_is_close_and_the_same_in_any_batch(hybrid):
    llm, prompts = (
        flambeau.llm.compile(hybrid.folder, "int8", cache_dtype="int8"),
        random_ids(40, 7),
    )
    expected = hybrid.model(torch.tensor(prompts[:1])).logits[0]
    assert (logits_of(llm, prompts[0]) - expected).norm() < 0.1 * expected.norm()
    assert llm.generate(prompts, 9, **EXACT) == [llm.generate(x, 9, **EXACT) for x in prompts]


def test_the_commands_read_a_hybrid(hybrid, cli):
    assert "1 recurrent states of 20480" in cli(f"inspect {hybrid.file} --json")
    assert "recurrence" in cli(f"profile {hybrid.file} --seconds 0.05")
