"""Checkpoints that are published quantised, against transformers' dequantised model."""

import json
import shutil
from pathlib import Path

import flambeau
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as compressed
from compressed_tensors.quantization.utils import calculate_qparams
from support import GPU_TARGET, relative_error
from support.language import (
    TEMPLATE,
    byte_tokenizer,
    logits_of,
    random_ids,
    save_tiny,
    tiny_decoder,
)

PACKED = Path(__file__).parents[2] / "artifacts/packed"
(IDS,) = random_ids(21)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}


def assert_close(actual, expected):
    assert (actual - expected).abs().max() < 1e-3 * expected.abs().max()


def dequantised(folder, **options):
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32, **options)
    return model(torch.tensor([IDS])).logits[0]


def stored_weights(llm, cli):
    """The formats of the quantised weights, and the bytes of all."""
    llm.save("m.flam")
    report = json.loads(cli("inspect m.flam --json"))
    return {row["format"] for row in report["formats"]}, report["weights"]["bytes"]


def rewrite(folder, change, **settings):
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    made = {key: y for name, x in tensors.items() for key, y in change(name, x.clone()).items()}
    safetensors.torch.save_file(made, file)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {**config.get("quantization_config", {}), **settings}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", sorted(x.name for x in PACKED.iterdir()))
def test_gptq_and_awq(name, cli):
    expected = safetensors.torch.load_file(PACKED / name / "expected.safetensors")
    llm = flambeau.llm.compile(PACKED / name)
    assert_close(logits_of(llm, expected["ids"].tolist()), expected["logits"])
    formats, size = stored_weights(llm, cli)
    assert formats == {"int8 in blocks of 64" if "row" in name else "int4 in blocks of 32"}
    if "3-bits" not in name:
        assert size < 1.15 * (PACKED / name / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq-act-order", {"quantize": "w4a8", "keep": "lm_head"}),
        ("gptq-by-row", {"quantize": "w8a8"}),
        ("gptq-experts", {"quantize": "w4a8", "keep": "lm_head"}),
    ],
)
def test_byte_activations_are_only_used_on_request(name, options):
    expected = safetensors.torch.load_file(PACKED / name / "expected.safetensors")
    llm = flambeau.llm.compile(PACKED / name, cache_dtype="float32", **options)
    errors = map(relative_error, logits_of(llm, expected["ids"].tolist()), expected["logits"])
    assert 1e-3 < np.median(list(errors)) < 0.05  # A token may go to another expert.


def test_a_gpu_reads_zero_points_and_act_order():
    expected = safetensors.torch.load_file(PACKED / "gptq-act-order/expected.safetensors")
    llm = flambeau.llm.compile(PACKED / "gptq-act-order", target=GPU_TARGET)
    assert_close(logits_of(llm, expected["ids"].tolist()), expected["logits"])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"num_bits": 4, "group_size": 128}, "int4 in blocks of 128"),
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, "int4 in blocks of 32"),
        ({"num_bits": 8, "strategy": "channel"}, "int8 in blocks of 128"),
        ({"type": "float", "strategy": "tensor"}, "fp8 in blocks of 128"),
        ({"type": "float", "strategy": "channel"}, "fp8 in blocks of 128"),
    ],
)
def test_compressed_tensors(weights, expected, tmp_path, cli):
    model, arguments = tiny_decoder("llama", **WIDE), compressed.QuantizationArgs(**weights)
    scheme = compressed.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = compressed.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    compressed.apply_quantization_config(model, config)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        groups = layer.weight.reshape(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "model")
    compressor.update_config(tmp_path / "model")
    llm = flambeau.llm.compile(tmp_path / "model")
    whole = transformers.CompressedTensorsConfig(run_compressed=False)
    assert_close(logits_of(llm, IDS), dequantised(tmp_path / "model", quantization_config=whole))
    formats, size = stored_weights(llm, cli)
    assert formats == {expected}
    assert size < 1.15 * (tmp_path / "model/model.safetensors").stat().st_size


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_float8_by_blocks(family, tmp_path, cli):
    def quantise(name, x):
        if "_proj" not in name:
            return {name: x}
        blocks = x.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).reshape(x.shape).to(torch.float8_e4m3fn)
        codes.view(torch.uint8)[0, :127] = torch.arange(127)  # Subnormal numbers too.
        return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}

    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    save_tiny(tmp_path / "model", family, **WIDE, **(experts if "moe" in family else {}))
    rewrite(tmp_path / "model", quantise, quant_method="fp8", weight_block_size=[128, 128])
    llm = flambeau.llm.compile(tmp_path / "model")
    whole = transformers.FineGrainedFP8Config(dequantize=True)
    assert_close(logits_of(llm, IDS), dequantised(tmp_path / "model", quantization_config=whole))
    formats, size = stored_weights(llm, cli)
    assert formats == {"fp8 in blocks of 128"}
    assert size < 1.15 * (tmp_path / "model/model.safetensors").stat().st_size


def test_mxfp4_experts(tmp_path, cli):
    def quantise(name, x):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: x}
        shape = len(x), x.shape[2], x.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint(119, 123, shape).byte()}

    save_tiny(tmp_path / "model", "gpt_oss", num_local_experts=8, num_experts_per_tok=2)
    rewrite(tmp_path / "model", quantise, quant_method="mxfp4")
    llm = flambeau.llm.compile(tmp_path / "model")
    whole = transformers.Mxfp4Config(dequantize=True)
    assert_close(logits_of(llm, IDS), dequantised(tmp_path / "model", quantization_config=whole))
    formats, size = stored_weights(llm, cli)
    assert formats == {"fp4 in blocks of 32"}
    assert size < 1.15 * (tmp_path / "model/model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_algo": "NVFP4"}, "modelopt"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "gptq with rotation"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq with marlin"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, ".* nvfp4"),
    ],
)
def test_another_format_is_refused_by_its_name(settings, name, tmp_path):
    save_tiny(tmp_path, "llama")
    rewrite(tmp_path, lambda name, x: {name: x}, **settings)
    with pytest.raises(flambeau.UnsupportedError, match=f"quantised by {name}"):
        flambeau.llm.compile(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, x: {} if name.endswith("q_proj.qzeros") else {name: x}, "lacks .*qzeros"),
        (lambda name, x: {name: x[:1] if name.endswith("qzeros") else x}, "do not fit its shape"),
    ],
)
def test_parts_that_do_not_fit_are_a_format_error(change, message, tmp_path):
    shutil.copytree(PACKED / "awq", tmp_path / "model")
    rewrite(tmp_path / "model", change)
    with pytest.raises(flambeau.FormatError, match=message):
        flambeau.llm.compile(tmp_path / "model")


def random_blocks(shape, kind):
    """The gguf package cannot quantise to every type. Any bytes are a valid block, so blocks are
    drawn until there are enough of a usual size."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    drawn = np.random.default_rng(sum(shape)).integers(256, size=(8192, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(drawn, kind)).max(-1)
    usual = drawn[(largest > 0.02) & (largest < 0.2)]
    chosen = torch.randint(len(usual), (*shape[:-1], shape[-1] // length)).numpy()
    return usual[chosen].reshape(*shape[:-1], -1)


def write_gguf(path, family, types, extra=lambda writer: None, squeezes=False, **changes):
    """The matrices take the types in turn."""
    config = (model := tiny_decoder(family, **WIDE, vocab_size=257, **changes)).config
    architecture = family.replace("_", "")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(512)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    vocabulary = byte_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get)])
    writer.add_token_types([1] * 256 + [3])
    writer.add_token_scores([0.0] * 257)
    writer.add_eos_token_id(256)
    writer.add_chat_template(TEMPLATE)
    extra(writer)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for name, x in model.named_parameters():
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), x.chunk(2, 1), strict=True):
                tensors[name.replace("gate_up", part) + ".weight"] = half
        else:
            name += ".weight" * name.endswith("down_proj")
            tensors[name] = x.squeeze() if squeezes else x
    kinds = iter([gguf.GGMLQuantizationType[name] for name in types] * len(tensors))
    for name, x in tensors.items():
        stored, kind = (x + 0.1 * torch.randn_like(x)).numpy(), None
        if x.ndim > 1 and not name.endswith("gate.weight"):
            kind = next(kinds)
            is_float = kind.name in ("F16", "BF16")
            stored = gguf.quantize(x.numpy(), kind) if is_float else random_blocks(x.shape, kind)
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


NARROW = ["Q6_K", "Q4_0", "Q4_K", "Q5_K", "Q8_0", "IQ4_NL", "IQ4_XS", "Q5_0"]
OTHERS = ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "MXFP4", "IQ2_XS", "F16", "BF16"]


@pytest.mark.parametrize(
    ("types", "is_tied"), [(NARROW, True), (NARROW[2:] + NARROW[:2], False), (OTHERS, False)]
)
def test_gguf(types, is_tied, tmp_path, cli):
    write_gguf(
        tmp_path / "m.gguf", "llama", types, tie_word_embeddings=is_tied, num_hidden_layers=1
    )
    llm = flambeau.llm.compile(tmp_path / "m.gguf")
    expected = dequantised(tmp_path, gguf_file="m.gguf")
    assert_close(logits_of(llm, IDS), expected)
    assert torch.equal(logits_of(llm, IDS[:1]), logits_of(llm, IDS)[:1])
    assert llm.encode([{"role": "user", "content": "é"}]) == byte_tokenizer().encode(
        "<user>é<assistant>"
    )
    if is_tied:
        assert stored_weights(llm, cli)[1] < 1.15 * (tmp_path / "m.gguf").stat().st_size
        quick = flambeau.llm.compile(tmp_path / "m.gguf", "w4a8")
        assert 1e-3 < relative_error(logits_of(quick, IDS), expected) < 0.05
        assert torch.equal(logits_of(quick, IDS[:1]), logits_of(quick, IDS)[:1])


def test_gguf_experts(tmp_path, cli):
    def experts(writer):
        writer.add_expert_count(3)
        writer.add_expert_used_count(2)

    sizes = {"num_experts": 3, "moe_intermediate_size": 768, "num_hidden_layers": 1}
    write_gguf(tmp_path / "m.gguf", "qwen3_moe", ["Q4_K"], experts, **sizes)
    llm = flambeau.llm.compile(tmp_path / "m.gguf")
    assert_close(logits_of(llm, IDS), dequantised(tmp_path, gguf_file="m.gguf"))
    assert stored_weights(llm, cli)[1] < 1.15 * (tmp_path / "m.gguf").stat().st_size


def test_a_gguf_matrix_of_one_row_is_stored_with_one_axis_or_two(tmp_path):
    def experts(writer):
        writer.add_expert_count(3)
        writer.add_expert_used_count(2)

    sizes = {"num_experts": 3, "moe_intermediate_size": 1408, "num_hidden_layers": 1}
    for name, squeezes in ("one.gguf", True), ("two.gguf", False):
        write_gguf(tmp_path / name, "qwen2_moe", ["F16"], experts, squeezes, **sizes)
    expected = dequantised(tmp_path, gguf_file="one.gguf")
    for name in "one.gguf", "two.gguf":
        assert_close(logits_of(flambeau.llm.compile(tmp_path / name), IDS), expected)


def test_a_gguf_files_scaling_of_rope_is_applied(tmp_path):
    def divisors(writer):
        writer.add_tensor("rope_freqs.weight", np.full(32, 4, np.float32))

    def linear(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(4)

    for name, extra in ("a.gguf", divisors), ("b.gguf", linear):
        write_gguf(tmp_path / name, "llama", ["Q8_0"], extra, num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=name)
        model.model.rotary_emb.inv_freq /= 4
        expected = model(torch.tensor([IDS])).logits[0]
        assert_close(logits_of(flambeau.llm.compile(tmp_path / name), IDS), expected)


def test_a_bad_gguf_file_names_its_fault(tmp_path):
    def stray(writer):
        writer.add_tensor("blk.0.ffn_up.scale", np.ones(1, np.float32))

    write_gguf(tmp_path / "m.gguf", "llama", ["Q4_0"], stray, num_hidden_layers=1)
    with pytest.raises(flambeau.UnsupportedError, match=r"no place for: blk\.0\.ffn_up\.scale"):
        flambeau.llm.compile(tmp_path / "m.gguf")
    with pytest.raises(flambeau.FormatError, match="name a GGUF file"):
        flambeau.llm.compile(tmp_path)
    whole = (tmp_path / "m.gguf").read_bytes()
    for length in 4, 30, 3000, len(whole) - 1000:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(flambeau.FormatError, match=r"cannot read .*cut\.gguf"):
            flambeau.llm.compile(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.add_expert_count(8), "holds a mixtral model"),
        (lambda writer: writer.add_uint16("split.count", 3), "one of several parts"),
    ],
)
def test_a_gguf_file_that_would_be_misread_is_refused(change, message, tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", ["Q4_0"], change, num_hidden_layers=1)
    with pytest.raises(flambeau.UnsupportedError, match=message):
        flambeau.llm.compile(tmp_path / "m.gguf")
