"""Checkpoints, the disk cache, the saved file, and the commands that read it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import flambeau
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flambeau._disk_cache import cached_folder
from flambeau.llm import _hub
from support.language import greedy, random_ids, save_tiny, tiny_decoder

ROOT = Path(__file__).parents[3]
LAYER = "model.layers.0.mlp.up_proj"


def without_torch(*arguments, **options):
    code = "import sys, runpy; sys.modules['torch'] = sys.modules['transformers'] = None; "
    code += "runpy.run_module('flambeau.llm', run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments), "--max-new-tokens", "9"]
    return subprocess.run(command, capture_output=True, **options)


def said(role, text):
    return {"role": role, "content": text}


def test_the_command_starts_from_the_disk_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMBEAU_CACHE", str(tiny.file.with_name("cache")))
    done = without_torch(tiny.folder, "hi", "--save", tmp_path / "copy.flam", check=True)
    assert done.stdout.decode() == tiny.llm.generate([said("user", "hi")], 9) + "\n"
    assert done.stderr == b""
    assert (tmp_path / "copy.flam").read_bytes() == tiny.file.read_bytes()


def test_the_command_chats_from_the_saved_file(tiny):
    first = tiny.llm.generate([said("user", "hi")], 9)
    second = tiny.llm.generate(
        [said("user", "hi"), said("assistant", first), said("user", "go")], 9
    )
    done = without_torch(tiny.file, input=b"hi\r\n\ngo\n", check=True)
    assert done.stdout.decode() == f"{first}\n{second}\n"
    assert b"compiled already" in without_torch(tiny.file, "--quantize", "int8").stderr


def test_inspect_bench_and_profile_take_the_saved_file(tiny, cli):
    report = json.loads(cli(f"inspect {tiny.file} --json --verify"))
    assert report["generation"]["cache_bytes_per_token"] == 512
    assert set(report["assets"]) == {"tokenizer.json", "text.json"}
    assert "vocabulary: 257" in cli(f"inspect {tiny.file}")
    timed = cli(f"bench {tiny.file} --seconds 0 --shape sequences=3 --shape cache=40")
    assert "ids [3], sequences [3], cache [40]" in timed
    assert "tokens/s" in timed
    assert "paged_attention" in cli(f"profile {tiny.file} --seconds 0 --shape ids=20")


def test_a_file_that_is_no_whole_language_model_is_a_format_error(tiny, tmp_path):
    data = tiny.file.read_bytes()
    (tmp_path / "damaged.flam").write_bytes(data.replace(b"<assistant>", b"<assistent>"))
    with pytest.raises(flambeau.FormatError, match="damaged"):
        flambeau.llm.load(tmp_path / "damaged.flam")
    flambeau.compile(ROOT / "examples/softmax.ir").save(tmp_path / "other.flam")
    with pytest.raises(flambeau.FormatError, match="holds no language model"):
        flambeau.llm.load(tmp_path / "other.flam")


def test_the_example_in_c_gives_the_same_tokens(tiny, tmp_path):
    library = flambeau._runtime.library_path()
    flags = [
        f"-I{Path(flambeau.__file__).with_name('include')}",
        library,
        f"-Wl,-rpath,{library.parent}",
    ]
    subprocess.run(
        ["cc", ROOT / "examples/embed/generate.c", *flags, "-o", tmp_path / "a"], check=True
    )
    lines = subprocess.check_output(
        [tmp_path / "a", tiny.file, "5", "6", "7"], text=True
    ).splitlines()
    options = {"temperature": 0.8, "top_p": 0.95, "seed": 1}
    expected = [tiny.llm.generate([5, 6, 7], 24), tiny.llm.generate([5, 6, 7], 24, **options)]
    assert [list(map(int, line.split())) for line in lines] == expected


def test_half_weights_stay_half_and_are_computed_with_in_float32(tmp_path):
    """Gemma scales its embedding by a buffer that must not be rounded. One weight is float32."""
    model = tiny_decoder("gemma3_text", vocab_size=4000, hidden_size=48).bfloat16()
    torch.nn.init.normal_(model.model.layers[0].self_attn.k_proj.float().weight, std=0.2)
    folder, (ids,) = tmp_path / "model", random_ids(20)
    model.save_pretrained(folder, max_shard_size="100KB")
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
        torch.tensor([ids])
    )
    sizes = []
    for dtype in (None, "float32"):
        llm = flambeau.llm.compile(folder, dtype=dtype)
        cache = llm.new_cache(2)
        ours = llm.forward(cache, {cache.add(): ids}, every=True)
        np.testing.assert_allclose(ours, expected.logits[0].detach(), rtol=1e-4, atol=1e-4)
        llm.save(tmp_path / "model.flam")
        sizes.append((tmp_path / "model.flam").stat().st_size)
    assert sizes[1] - sizes[0] == pytest.approx(2 * model.num_parameters(), rel=0.05)


def test_keep_takes_the_names_that_transformers_gives(tmp_path, cli):
    save_tiny(tmp_path / "model", "llama")
    flambeau.llm.compile("model", "int8", keep=["lm_head", "model.layers.0.mlp"]).save("m.flam")
    notes = json.loads(cli("inspect m.flam --json"))["formats"]
    kept = {note["weight"].split(".")[-2] for note in notes if "keep" in note["reason"]}
    assert kept == {"lm_head", "gate_proj", "up_proj", "down_proj"}
    with pytest.raises(flambeau.InputError, match="the pattern 'head' of `keep` matches no"):
        flambeau.llm.compile("model", "int8", keep="head")


def test_quantised_experts_give_one_reply_in_any_batch_and_keep_their_router(tmp_path, cli):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 640}
    model = tiny_decoder("mixtral", **sizes, initializer_range=0.05, num_local_experts=4).half()
    model.save_pretrained(tmp_path / "model")
    llm, prompts = flambeau.llm.compile(tmp_path / "model", "int8"), random_ids(40, 3, 9)
    replies = llm.generate(prompts, 9, logprobs=1)
    assert replies == [llm.generate(prompt, 9, logprobs=1, prefill_chunk=2) for prompt in prompts]
    theirs = model.float()(torch.tensor(prompts[:1])).logits[0, -1].log_softmax(-1)
    assert replies[0].logprobs[0].logprob == pytest.approx(theirs.max().item(), abs=0.05)
    llm.save(tmp_path / "model.flam")
    notes = json.loads(cli(f"inspect {tmp_path / 'model.flam'} --json"))["formats"]
    formats = {note["weight"].partition("mlp.")[2]: note["format"][:4] for note in notes}
    assert [formats[name] for name in ("gate.weight", "experts.down_proj")] == ["floa", "int8"]


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change, file="model.safetensors"):
    weights = safetensors.torch.load((folder / file).read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, folder / file)


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda x: os.truncate(x / "model.safetensors", 9999), "Format", "model.safetensors: "),
        (
            lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"),
            "Format",
            "has no model.safe",
        ),
        (lambda x: (x / "config.json").write_text("{"), "Format", "config.json: "),
        (lambda x: (x / "tokenizer.json").write_text("{"), "Format", "the tokenizer"),
        (
            lambda x: edit_config(x, intermediate_size=32),
            "Format",
            "and 3 more do not fit config.json",
        ),
        (
            lambda x: edit_weights(x, lambda w: w.pop("model.norm.weight")),
            "Format",
            "lacks the weights model.norm",
        ),
        (
            lambda x: edit_config(x, quantization_config={"quant_method": "awq"}),
            "Unsupported",
            "by awq",
        ),
        (
            lambda x: edit_weights(x, lambda w: w.update({f"{LAYER}.weight_scale": torch.ones(1)})),
            "Unsupported",
            "no place for: model.layers.0.mlp.up_proj.weight_scale",
        ),
        (
            lambda x: edit_config(x, num_hidden_layers=1),
            "Unsupported",
            "no place for: model.layers.1",
        ),
        (lambda x: (x / "adapter_model.bin").touch(), "Format", "adapter_model.safetensors"),
        (lambda x: edit_config(x, model_type="vit"), "Unsupported", "does not generate text"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_is_refused_in_a_line(
    tiny, tmp_path, spoil, kind, message
):
    spoil(shutil.copytree(tiny.folder, tmp_path / "model"))
    with pytest.raises(getattr(flambeau, f"{kind}Error"), match=message) as refusal:
        flambeau.llm.compile(tmp_path / "model")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_shards_of_one_revision_are_downloaded(tmp_path, monkeypatch, is_mirror):
    snapshot, asked, unreachable = tmp_path / "c0ffee", [], []
    tiny_decoder("llama").save_pretrained(snapshot, max_shard_size="200KB")
    (snapshot / "consolidated.safetensors").touch()

    def download(name, file, revision):
        asked.append((file, revision))
        if not (snapshot / file).exists():
            errors, response = huggingface_hub.errors, Mock(status_code=404)
            if is_mirror:  # Its 404 lacks the hub's header that names the cause.
                cause = errors.HfHubHTTPError(file, response=response)
                raise errors.LocalEntryNotFoundError(file) from cause
            raise errors.RemoteEntryNotFoundError(file, response=response)
        if file in unreachable:
            raise huggingface_hub.errors.LocalEntryNotFoundError(f"no answer for {file}")
        return snapshot / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert _hub.find("some/model", "v2").folder == snapshot
    assert [revision for _, revision in asked] == ["v2"] + ["c0ffee"] * (len(asked) - 1)
    weights = [
        file for file, _ in asked if file.endswith(".safetensors") and (snapshot / file).exists()
    ]
    assert weights == sorted(file.name for file in snapshot.glob("model-*"))
    unreachable.append("generation_config.json")
    with pytest.raises(flambeau.FormatError, match="no answer for generation_config"):
        _hub.find("some/model", None)
    unreachable.clear()
    (snapshot / weights[1]).unlink()
    with pytest.raises(flambeau.FormatError, match=weights[1]):
        _hub.find("some/model", None)


def test_an_adapters_entry_in_the_disk_cache_follows_its_base_model(tmp_path):
    base, adapter, keys = tmp_path / "base", tmp_path / "adapter", []
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    for layers in 1, None, 2:
        if layers:
            save_tiny(base, "llama", num_hidden_layers=layers)
        keys.append(_hub.find(adapter, None).stamps())
    assert keys[0] == keys[1] != keys[2]


def test_tensors_that_text_does_not_pass_through_are_left_out(tiny, tmp_path):
    names = "v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    edit_weights(folder, lambda weights: weights.update({name: torch.ones(2) for name in names}))
    assert flambeau.llm.compile(folder).generate([5, 6], 9) == tiny.llm.generate([5, 6], 9)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_is_applied_whole_with_its_bases_tokenizer_or_refused(tiny, tmp_path, use_dora):
    import peft  # The other tests also run where it is not installed.

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder)
    config = peft.LoraConfig(target_modules=["up_proj"], use_dora=use_dora)
    model, folder = peft.get_peft_model(base, config).eval(), tmp_path / "adapter"
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight += torch.randn_like(weight) / 4
    model.save_pretrained(folder)
    llm = flambeau.llm.compile(folder)
    ids = llm.encode("hello")
    assert llm.generate(ids, 9, stop_tokens=[]) == greedy(model.base_model.model, ids, 9)

    def rename(weights):
        weights.update({name.replace("layers", "blocks"): weights.pop(name) for name in [*weights]})

    edit_weights(folder, rename, "adapter_model.safetensors")
    with pytest.raises(flambeau.UnsupportedError, match=r"no place for: .*blocks"):
        flambeau.llm.compile(folder)


def test_the_disk_cache_sees_a_shard_of_the_same_size_and_time_in_a_subfolder(tmp_path):
    shard, stamps = tmp_path / "shards" / "one.safetensors", []
    shard.parent.mkdir()
    index = {"weight_map": {"weight": "shards/one.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for data in b"old", b"new":
        shard.with_name("next").write_bytes(data)
        os.utime(shard.with_name("next").replace(shard), (1, 1))
        stamps.append(_hub.find(tmp_path, None).stamps())
    assert stamps[0] != stamps[1]


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_scaled_rope_lengthens_the_context(tmp_path, kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    save_tiny(tmp_path, "llama", max_position_embeddings=128, rope_parameters=rope)
    assert flambeau.llm.compile(tmp_path).engine.longest_prompt == 512


def test_values_too_large_for_a_float16_cache_name_the_remedy(tmp_path):
    model = tiny_decoder("llama")
    model.model.layers[0].self_attn.v_proj.weight.mul_(2.0**17)
    model.save_pretrained(tmp_path)
    with pytest.raises(flambeau.Error, match='cache_dtype="float32"'):
        flambeau.llm.compile(tmp_path, cache_dtype="float16").generate([5, 6, 7])


def test_the_disk_cache_evicts_the_least_recently_used_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMBEAU_CACHE", str(tmp_path))
    monkeypatch.setenv("FLAMBEAU_CACHE_GB", "2.5e-6")
    (users := tmp_path / ("0" * 32)).mkdir()

    def entry(key, size=1000):
        return cached_folder(key, lambda folder: (folder / "data").write_bytes(bytes(size)))

    first, second = entry(1), entry(2)
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    assert entry(1) == first
    third = entry(3)
    assert set(tmp_path.iterdir()) == {users, first, third}
    too_large = entry(4, 9999)
    assert set(tmp_path.iterdir()) == {users, too_large}
    monkeypatch.setenv("FLAMBEAU_CACHE_GB", "plenty")
    with pytest.raises(flambeau.InputError, match="FLAMBEAU_CACHE_GB"):
        entry(5)


def test_a_target_that_cannot_run_here_is_refused_before_compiling(tmp_path):
    with pytest.raises(flambeau.UnsupportedError, match="cannot run aarch64"):
        flambeau.llm.compile(tmp_path / "absent", target="aarch64")


def test_compiling_leaves_progress_bars_on(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    transformers.logging.enable_progress_bar()
    flambeau.llm.compile(tmp_path)
    assert transformers.logging.is_progress_bar_enabled()
