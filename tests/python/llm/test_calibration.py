"""Four-bit weights that are calibrated, and the KV caches of quantised models."""

import functools
import json
import subprocess
import sys

import flambeau
import pytest
import torch
import transformers
from support import relative_error
from support.language import byte_tokenizer, logits_of, random_ids, save_tiny, tiny_decoder

(IDS,) = random_ids(40)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.05, "vocab_size": 257}


def error_of(llm, model):
    return relative_error(logits_of(llm, IDS), model(torch.tensor([IDS])).logits[0])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """As in a trained model, a few channels of the activations are far larger than the rest."""
    folder, model = tmp_path_factory.mktemp("uneven"), tiny_decoder("llama", **SIZES)
    with torch.no_grad():
        for name, gains in model.named_parameters():
            if "norm" in name:
                gains.fill_(0.1)[::32] = 4
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder, model


@functools.cache
def compiled(folder, quantize, **options):
    return flambeau.llm.compile(folder, quantize, threads=2, **options)


@pytest.mark.parametrize("quantize", ["int4", "w4a8"])
def test_calibration_lowers_the_error(uneven, quantize, cli):
    folder, model = uneven
    llm, plain = compiled(folder, quantize), compiled(folder, quantize, calibration=False)
    assert error_of(llm, model) < 2 / 3 * error_of(plain, model)
    llm.save("m.flam")
    formats = json.loads(cli("inspect m.flam --json"))["formats"]
    assert {row["format"].split()[0] for row in formats} >= {"normal4", "int6"}


def test_the_file_is_the_same_each_time(uneven, tmp_path, monkeypatch):
    compiled(uneven[0], "w4a8").save(tmp_path / "2.flam")
    monkeypatch.setenv("FLAMBEAU_CACHE", str(tmp_path / "another cache"))
    flambeau.llm.compile(uneven[0], "w4a8", threads=1).save(tmp_path / "1.flam")
    assert (tmp_path / "1.flam").read_bytes() == (tmp_path / "2.flam").read_bytes()


def test_texts_of_ones_own(uneven, tmp_path):
    folder, model = uneven
    text = "The quick brown fox jumps over the lazy dog, 0123456789. " * 12
    llm = flambeau.llm.compile(folder, "int4", calibration=[text, ""], cache_dtype="int8")
    plain = compiled(folder, "int4", calibration=False)
    assert error_of(llm, model) < 2 / 3 * error_of(plain, model)
    llm.save(tmp_path / "ours.flam")
    (tmp_path / "text").write_text(text, "utf-8-sig")
    flags = "--quantize", "int4", "--calibration", tmp_path / "text", "--cache-dtype", "int8"
    command = [
        sys.executable,
        "-m",
        "flambeau.llm",
        folder,
        *flags,
        "--save",
        tmp_path / "its.flam",
    ]
    subprocess.run(command, check=True)
    assert (tmp_path / "ours.flam").read_bytes() == (tmp_path / "its.flam").read_bytes()


@pytest.mark.parametrize(
    ("quantize", "calibration", "message"),
    [
        ("int8", ["a"], "is for quantize='int4'"),
        ("int4", [], "texts, chats or lists of ids"),
        ("int4", [3.5], "texts, chats or lists of ids"),
        ("int4", b"a", "texts, chats or lists of ids"),
        ("int4", [""], "are empty"),
        ("int4", [[1, 257]], "the token 257"),
    ],
)
def test_bad_texts_are_refused(uneven, quantize, calibration, message):
    with pytest.raises(flambeau.InputError, match=message):
        flambeau.llm.compile(uneven[0], quantize, calibration=calibration)


def test_experts_that_calibration_never_reaches_are_rounded_plainly(tmp_path):
    model = save_tiny(tmp_path, "mixtral", **SIZES, num_local_experts=6, num_experts_per_tok=1)
    plain = error_of(flambeau.llm.compile(tmp_path, "w4a8", calibration=False), model)
    assert error_of(flambeau.llm.compile(tmp_path, "w4a8", calibration=[[5]]), model) < 1.3 * plain


def test_an_encoder_decoder_is_calibrated(tmp_path, cli):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 99}
    config = transformers.BartConfig(
        **sizes, encoder_ffn_dim=64, decoder_ffn_dim=64, max_position_embeddings=40
    )
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    llm, exact = (flambeau.llm.compile(tmp_path / "model", x) for x in ("int4", None))
    ours, theirs = (x.generate([5, 6, 7], 1, logprobs=99).logprobs[0] for x in (llm, exact))
    assert ours.logprob == pytest.approx(theirs.logprob, abs=0.05)
    llm.save("m.flam")
    formats = json.loads(cli("inspect m.flam --json"))["formats"]
    assert any("encoder" in x["weight"] and "normal4" in x["format"] for x in formats)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_reply_is_the_same_however_it_is_computed(family, tmp_path):
    save_tiny(tmp_path, family, **({"sliding_window": 100} if family == "mistral" else {}))
    llm = flambeau.llm.compile(tmp_path, "w4a8", cache_dtype="int8", threads=2)
    prompts = [x * 2 for x in random_ids(265, 4, 60)]
    options = {"temperature": 0.3, "seed": 1, "logprobs": 1, "max_new_tokens": 24}
    alone = [
        llm.generate(x, speculate=False, prefill_chunk=7, cache_salt="alone", **options)
        for x in prompts
    ]
    for _ in "anew", "from the prefix cache":
        assert [x.logprobs for x in llm.generate(prompts, **options)] == [x.logprobs for x in alone]
    assert llm.statistics()["reused_tokens"] > 0


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
@pytest.mark.parametrize("factor", [1e-9, 1e7])
def test_keys_and_values_of_any_magnitude_survive_the_cache(cache_dtype, factor, tmp_path):
    model = tiny_decoder("llama", initializer_range=0.1)
    for attention in (layer.self_attn for layer in model.model.layers):
        for name in "k", "v":
            getattr(attention, f"{name}_proj").weight.mul_(factor)
        for name in "q", "o":
            getattr(attention, f"{name}_proj").weight.div_(factor)
    model.save_pretrained(tmp_path)
    assert error_of(flambeau.llm.compile(tmp_path, "int8", cache_dtype=cache_dtype), model) < 0.025
