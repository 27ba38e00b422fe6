"""flambeau.llm against transformers."""

import json
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import flambeau
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from flambeau.llm import _load
from flambeau.llm._sampling import Sampler
from support import TARGET

EXAMPLE = Path(__file__).parents[3] / "examples" / "llama.py"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 40},
    "mistral": {"sliding_window": 9},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 3, **MIXED},
    "gemma3_text": MIXED,
    "phi3": {"sliding_window": 20},
    "gpt2": {"n_positions": 48, "scale_attn_by_inverse_layer_idx": True},
}


def save_tiny(folder, family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**TINY, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    return model.eval()


def greedy(model, ids, count):
    made = model.generate(
        torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return made[0, len(ids) :].tolist()


@pytest.fixture(scope="module", autouse=True)
def _own_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAMBEAU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Llama whose tokens are bytes: its folder, transformers' model, and ours."""
    folder = tmp_path_factory.mktemp("tiny")
    model = save_tiny(folder, "llama", vocab_size=256, **FAMILIES["llama"])
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    outer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
    outer.save_pretrained(folder)
    return folder, model, flambeau.llm.compile(folder, threads=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_past_the_window(family, tmp_path):
    model = save_tiny(tmp_path, family, **FAMILIES[family])
    llm, ids = flambeau.llm.compile(tmp_path, threads=2), torch.randint(300, (48,))
    cache = llm.new_cache(3)
    sequence, chunks = cache.add(), ids.split([1, 22, 18, *[1] * 7])
    ours = np.concatenate([llm.forward(cache, {sequence: x.tolist()}, every=True) for x in chunks])
    theirs = model(ids[None]).logits[0]
    torch.testing.assert_close(torch.tensor(ours), theirs, rtol=1e-4, atol=1e-4)
    if family == "gpt2":
        with pytest.raises(flambeau.InputError, match="has 48 positions"):
            llm.generate(ids.tolist(), 2)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("bloom", {}, "BloomForCausalLM"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rotary"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal"),
    ],
)
def test_what_the_cache_cannot_honour_is_refused_by_name(family, changes, message, tmp_path):
    save_tiny(tmp_path, family, **changes)
    with pytest.raises(flambeau.UnsupportedError, match=message):
        flambeau.llm.compile(tmp_path)


def test_a_prompt_gives_the_same_tokens_alone_and_in_any_batch(tiny):
    _, model, llm = tiny
    prompts = [torch.randint(1, 256, (length,)).tolist() for length in (1, 40, 7, 19, 3)]
    alone = [llm.generate(prompt, 12) for prompt in prompts]
    assert alone == [greedy(model, prompt, 12) for prompt in prompts]
    assert llm.generate(prompts, 12) == alone
    assert llm.generate(prompts, 12, max_batch=2, prefill_chunk=5) == alone
    stop = alone[1][4]
    assert llm.generate(prompts[1], 12, stop_tokens=[stop]) == alone[1][: alone[1].index(stop) + 1]
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "seed": 3}
    sampled = llm.generate(prompts, 12, **options)
    assert sampled[2] == list(llm.stream(prompts[2], 12, **options)) != alone[2]


def test_logits_keep_their_bits_after_a_fork_or_a_rollback(tiny):
    llm, ids = tiny[2], list(range(1, 30))
    cache = llm.new_cache(8)
    plain, other = cache.add(), cache.add()
    expected = llm.forward(cache, {plain: ids})[0]
    llm.forward(cache, {other: [*ids[:20], 7, 7, 7]})
    cache.roll_back(other, 3)
    both = llm.forward(cache, {cache.fork(other): ids[20:], other: ids[20:]})
    assert both.tolist() == [expected.tolist()] * 2


def test_text_is_streamed_in_whole_characters_and_chats_use_the_template(tiny):
    llm = tiny[2]
    assert "".join(llm.stream("héllo", 40)) == llm.generate("héllo", 40) != ""
    chat = [{"role": "user", "content": "hi"}]
    assert llm.generate(chat, 9) == llm.generate(["<user>hi<assistant>"], 9)[0]
    for prompt, message in (("", "at least one token"), ([256], "from 0 to 255")):
        with pytest.raises(flambeau.InputError, match=message):
            llm.generate(prompt)


def test_the_command_starts_from_the_disk_cache(tiny):
    folder, _, llm = tiny
    without_torch = "import sys, runpy; sys.modules['torch'] = None; "
    without_torch += "runpy.run_module('flambeau.llm', run_name='__main__')"
    command = [sys.executable, "-c", without_torch, folder, "hi", "--max-new-tokens", "9"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout.decode() == llm.generate([{"role": "user", "content": "hi"}], 9) + "\n"
    assert done.stderr == b""


def test_an_adapters_entry_in_the_disk_cache_follows_its_base_model(tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(_load, "cached_folder", lambda key, fill: keys.append(key))
    monkeypatch.setattr(_load, "_load", lambda folder, threads: None)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    for layers in 1, None, 2:
        if layers:
            save_tiny(base, "llama", num_hidden_layers=layers)
        flambeau.llm.compile(adapter)
    assert keys[0] == keys[1] != keys[2]


def test_the_example_gives_the_same_tokens(tiny):
    folder, _, llm = tiny
    example = runpy.run_path(EXAMPLE)
    tokens = example["greedy_tokens"](*example["build"](folder), [5, 6, 7])
    assert list(islice(tokens, 24)) == llm.generate([5, 6, 7], 24)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, 1), [0.1, 0.5, 0.15, 0.25]),
        ((0.5, 2, 1), [0, 0.8, 0, 0.2]),
        ((1, None, 0.8), [0, 5 / 9, 1 / 6, 5 / 18]),
    ],
)
def test_sampling_follows_temperature_top_k_and_top_p(options, shares):
    pick, logits = Sampler(*options, seed=0), np.log([0.1, 0.5, 0.15, 0.25], dtype=np.float32)
    counts = np.bincount([pick(logits) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_pretrained_models_give_transformers_tokens(name):
    llm = flambeau.llm.compile(name, target=TARGET)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [llm.encode("The history of the lighthouse begins"), llm.encode("1, 2, 3,")]
    expected = [greedy(model, prompt, 64) for prompt in prompts]
    assert llm.generate(prompts, 64, stop_tokens=[]) == expected
    if name == SMOL:
        example = runpy.run_path(EXAMPLE)
        built = example["build"](flambeau.llm._load._fetch(name))
        assert list(islice(example["greedy_tokens"](*built, prompts[0]), 64)) == expected[0]
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        assert (
            llm.encode(chat)
            == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
        assert "Paris" in flambeau.llm.compile(name, "int4").generate(chat)
