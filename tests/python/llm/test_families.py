"""Each family of models, against transformers."""

import copy
import re
import runpy
from itertools import islice
from pathlib import Path

import flambeau
import numpy as np
import pytest
import torch
import transformers
from support import GPU_TARGET, TARGET
from support.language import DELTA, LATENT, SMOL, TINY, greedy, logits_of, random_ids, save_tiny
from support.vision import CONFIGS

EXAMPLE = Path(__file__).parents[3] / "examples" / "llama.py"
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
INDEXED = {"index_topk": 20, "index_head_dim": 16, "index_n_heads": 16}
DECODERS = {
    "qwen2": {"use_sliding_window": True, **MIXED},
    "mistral": {"sliding_window": 9},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 3, **MIXED},
    "gemma3_text": MIXED,
    # Its full layers have fewer and wider heads than its sliding ones.
    "gemma4_text": {"global_head_dim": 32, "num_global_key_value_heads": 1, **MIXED}
    | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    "gpt2": {"n_positions": 64, "scale_attn_by_inverse_layer_idx": True},
    # These two compute attention themselves: with ALiBi, and with a window in every other layer.
    "bloom": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 9},
    "mixtral": EXPERTS,
    "qwen3_moe": {"head_dim": 40, "moe_intermediate_size": 32, "mlp_only_layers": [0], **EXPERTS},
    "gpt_oss": {**EXPERTS, **MIXED},
    # Its last two layers attend to the keys of the first two.
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 8}
    | {"layer_types": MIXED["layer_types"] * 2, "sliding_window": 9}
    | {"vocab_size_per_layer_input": 300, "activation_sparsity_pattern": [0.9, 0.0] * 2},
    "llama4_text": {**EXPERTS, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 10, "floor_scale": 13},
    "deepseek_v3": {**LATENT, "first_k_dense_replace": 2},
    "glm_moe_dsa": {**LATENT, **INDEXED, "first_k_dense_replace": 2},
    "qwen4_text": {**DELTA, "layer_types": ["linear_attention", "indexed_attention"]}
    | {"hc_lowrank": 16, "indexer_head_dim": 16, "indexer_budget": 20},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": list(range(2, 10))}
SCALED = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40},
    "qwen3": {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 40}},
    "phimoe": {
        **EXPERTS,
        "rope_parameters": LONGROPE
        | {"original_max_position_embeddings": 40, "short_mscale": 1.1, "long_mscale": 1.3},
    },
    "llama": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 40,
    },
}
ENCODER_DECODERS = {
    "t5": {"d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 3}
    | {
        "relative_attention_max_distance": 20,
        "decoder_start_token_id": 0,
        "initializer_factor": 1.5,
    },
    "bart": {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "init_std": 0.3}
    | {"max_position_embeddings": 300},
}
ENCODER_DECODERS["m2m_100"] = ENCODER_DECODERS["bart"]
T5GEMMA = {**TINY, **MIXED, "vocab_size": 999, "attn_logit_softcapping": 2.0, "bos_token_id": 2}
ENCODER_DECODERS["t5gemma"] = {"encoder": T5GEMMA, "decoder": dict(T5GEMMA)}


@pytest.mark.sweep
@pytest.mark.parametrize("family", DECODERS)
def test_logits_match_past_the_window(family, tmp_path):
    model = save_tiny(tmp_path, family, **DECODERS[family])
    llm, ids = (
        flambeau.llm.compile(tmp_path, target=TARGET, threads=2),
        torch.randint(1, 300, (48,)),
    )
    cache = llm.new_cache(3)
    sequence, chunks = cache.add(), ids.split([1, 22, 18, *[1] * 7])
    ours = np.concatenate([llm.forward(cache, {sequence: x.tolist()}, every=True) for x in chunks])
    torch.testing.assert_close(torch.tensor(ours), model(ids[None]).logits[0], rtol=1e-4, atol=1e-4)

    prompts = [ids.tolist(), ids[:35].tolist(), [5, 6, 7] * 9]
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    assert llm.generate(prompts, 12) == expected
    assert [llm.generate(prompt, 12, speculate=False) for prompt in prompts] == expected
    assert llm.statistics()["reused_tokens"] >= 80
    if family == "deepseek_v3":  # Each of two layers stores the latent and its RoPE, twice.
        assert llm.statistics()["pages"] == 2**28 // (2 * 2 * (16 + 8) * 4 * 16)
    if family == "gpt2":
        with pytest.raises(flambeau.InputError, match="has 64 positions"):
            llm.generate(ids.tolist(), 18)


@pytest.mark.parametrize("family", SCALED)
def test_a_rotary_embedding_follows_the_length_of_each_sequence(family, tmp_path):
    model = save_tiny(tmp_path, family, **copy.deepcopy(SCALED[family]))
    llm, (ids,) = flambeau.llm.compile(tmp_path, target=TARGET, threads=2), random_ids(70)
    # They share their start. Some stay short, some grow past the threshold, and some begin there.
    prompts = [ids[:20], ids[:34], ids[:40], ids[:41], ids[:50], ids, [4, 5] * 18]
    expected = [greedy(copy.deepcopy(model), prompt, 14) for prompt in prompts]
    assert llm.generate(prompts, 14, prefill_chunk=24) == expected
    assert [llm.generate(prompt, 14) for prompt in prompts] == expected
    logits = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits_of(llm, ids), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_an_encoder_decoder_gives_transformers_tokens(family, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=999, d_model=64, **copy.deepcopy(ENCODER_DECODERS[family])
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    model.generation_config.forced_bos_token_id = 7 if family == "bart" else None
    model.generation_config.forced_eos_token_id = None
    model.save_pretrained(tmp_path / "model")
    llm = flambeau.llm.compile(tmp_path / "model", target=TARGET, threads=2)
    prompts = random_ids(1, 17, 260, 5)
    options = {"stop_tokens": [], "logprobs": 999}
    replies = llm.generate(prompts, 40, **options)
    assert [reply.tokens for reply in replies] == [greedy(model, prompt, 40) for prompt in prompts]
    if TARGET != GPU_TARGET:
        assert replies == [llm.generate(prompt, 40, **options) for prompt in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        settings = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        made = model.generate(torch.tensor([prompt]), max_new_tokens=40, **settings)
        theirs = torch.cat(made.logits).log_softmax(-1)
        ours = torch.tensor([sorted(each.likeliest) for each in reply.logprobs])[..., 1]
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert llm.statistics()["free_pages"] == llm.statistics()["pages"]

    # The table is in three places of the model, and in two methods.
    llm.save(tmp_path / "model.flam")
    stored = np.fromfile(
        tmp_path / "model.flam", np.float32, (tmp_path / "model.flam").stat().st_size // 4
    )
    assert (stored == model.get_input_embeddings().weight[500, 9].item()).sum() == 1
    if family == "bart":
        with pytest.raises(flambeau.InputError, match="the encoder has 300 positions"):
            llm.generate([5] * 301)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "minimax",
            {**EXPERTS, "layer_types": DELTA["layer_types"]},
            r"layers\.0\.self_attn gives other results",
        ),
        ("doge", {}, r"in model\.layers\.0\.self_attn, it computes attention itself"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
    ],
)
def test_what_the_cache_cannot_honour_is_refused_in_a_line(family, changes, message, tmp_path):
    save_tiny(tmp_path, family, **changes)
    with pytest.raises(flambeau.UnsupportedError, match=message) as refusal:
        flambeau.llm.compile(tmp_path)
    assert "\n" not in str(refusal.value)


def test_the_manual_lists_the_families_that_are_tested():
    recurrent = runpy.run_path(Path(__file__).with_name("test_recurrent.py"))["FAMILIES"]
    tested = {
        *DECODERS,
        *SCALED,
        *ENCODER_DECODERS,
        *recurrent,
        *CONFIGS,
        "qwen3_5_text",
        "whisper",
    }
    manual = (EXAMPLE.parents[1] / "docs" / "llm.md").read_text()
    table = manual.partition("| Kind | Tested families |")[2].partition("\n\n")[0]
    assert set(re.findall("`(.+?)`", table)) == tested


def test_the_example_gives_the_same_tokens(tiny):
    example = runpy.run_path(EXAMPLE)
    tokens = example["greedy_tokens"](*example["build"](tiny.folder), [5, 6, 7])
    assert list(islice(tokens, 24)) == tiny.llm.generate([5, 6, 7], 24, stop_tokens=[])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL, "google/flan-t5-small"])
def test_pretrained_models_give_transformers_tokens(name):
    llm = flambeau.llm.compile(name, target=TARGET)
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    texts = "The history of the lighthouse begins", "Translate to German: The house is very old."
    prompts = list(map(llm.encode, texts))
    expected = [greedy(model, prompt, 64) for prompt in prompts]
    assert llm.generate(prompts, 64, stop_tokens=[]) == expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert prompts == tokenizer(list(texts))["input_ids"]
    if name == SMOL:
        example = runpy.run_path(EXAMPLE)
        built = example["build"](flambeau.llm._hub.find(name, None).folder)
        assert list(islice(example["greedy_tokens"](*built, prompts[0]), 64)) == expected[0]
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        assert llm.encode(chat) == theirs["input_ids"]
        assert "Paris" in flambeau.llm.compile(name, "int4").generate(chat)
