"""Makes a tiny model of any family of transformers, with random weights, for try-families."""

import copy
import dataclasses
import inspect
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, MOST_PARAMETERS = 400, 30_000_000
# Each size, and the names that configs have for it.
SIZES = {
    1: """indexer_kv_heads index_kv_heads n_shared_experts first_k_dense_replace num_dense_layers
        n_group topk_group n_groups mamba_n_groups mamba_ngroups num_global_key_value_heads""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_k
        moe_topk moe_top_k top_k_experts linear_num_key_heads encoder_layers num_kv_shared_layers
        o_groups attn_layer_period expert_layer_period swa_num_key_value_heads zero_expert_num""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks
        num_attention_heads n_head n_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads swa_num_attention_heads depth""",
    8: "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads laurel_rank",
    16: """head_dim d_head kv_channels v_head_dim qk_nope_head_dim kv_lora_rank state_size
        ssm_state_size mamba_d_state mamba_d_head mamba_head_dim mamba_headdim linear_head_dim
        linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim index_n_heads
        hidden_size_per_layer_input hc_lowrank chunk_size mamba_chunk_size swa_head_dim
        swa_v_head_dim o_lora_rank adapter_rank""",
    24: """sliding_window sliding_window_size attention_chunk_size attention_window_size
        window_size index_topk indexer_budget q_lora_rank""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim""",
    64: """hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim embedding_dim
        embed_dim out_hidden_size projection_dim text_hidden_size vision_output_dim
        output_proj_dims projector_input_dim projector_output_dim projector_hidden_size
        mm_embed_dim""",
    96: """intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim encoder_ffn_dim
        d_inner dff ffn_hidden_size dense_intermediate_size mlp_dim alignment_intermediate_size
        projection_intermediate_size""",
    128: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
TINY: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
TINY |= {"attn_layer_offset": 1, "use_mamba_kernels": False, "default_language": "en_XX"}
# Tried in turn, until transformers can run the model.
ADJUSTMENTS: list[dict[str, Any]] = [
    {},
    {"num_key_value_heads": 4, "num_kv_heads": 4, "num_heads": 8},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_kv_shared_layers": 0, "unpadded_vocab_size": VOCABULARY},
    {"layer_types": ["linear_attention", "full_attention"] * 2},
    {"layer_types": ["linear_attention", "full_attention"] * 2, "num_key_value_heads": 4},
    {"attn_layer_indices": [1, 3]},
    {"layer_types": ["conv", "full_attention"] * 2},
    {"layers_block_type": ["linear_attention", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
    {"attention_types": [[["global", "local"], 2]], "num_heads": 4},
    {"head_dim": 128, **{name: 512 for name, size in TINY.items() if size == 64}},
]
# The same, for a model that takes images. RoPE with several axes needs a usual head.
_TOWER: dict[str, Any] = {"num_heads": 4, "window_size": 112, "num_kv_shared_layers": 0}
_TOWER |= {name: [1] for name in ("deepstack_visual_indexes", "fullatt_block_indexes")}
_TOWER |= {"vision_feature_layers": [-1, -2], "unpadded_vocab_size": VOCABULARY}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
VISION_ADJUSTMENTS: list[dict[str, Any]] = [
    _TOWER | changes
    for changes in (
        {},
        {"num_key_value_heads": 4, "image_size": 256, "patch_size": 16},
        {"num_key_value_heads": 4, "text_config": {"rope_parameters": _AXES}},
        ADJUSTMENTS[-1],
        {"num_key_value_heads": 4, "head_dim": 8},
    )
]
# Families that use another's processor.
RELATIVES = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v", "glmga": "glm46v"}
RELATIVES |= {"qwen3_vl_moe": "qwen3_vl", "cosmos3_omni": "qwen3_vl"}
# What the processors call the tokens that they need, and the number of tokens for a tile.
MARKS = """image video audio boi eoi boa eoa vision_start vision_end start_image end_image
        image_start image_end context_image video_start video_end img_line_break image_thumbnail
        image_wrapper slice_start slice_end image_id_start image_id_end image_newline
        image_boundary image_break pad bos eos"""
COUNTS = "image_seq_length", "image_seq_len", "num_image_tokens", "num_query_tokens"


def tiny_settings(kind: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    settings = {name: size for name, size in sizes.items() if name in names}
    for name, part in kind.sub_configs.items():
        if usual := getattr(kind(), name, None) or (name == "vision_config" and part()):
            settings[name] = (
                {"model_type": usual.model_type} if part is transformers.AutoConfig else {}
            )
            settings[name] |= tiny_settings(type(usual), sizes) | sizes.get(name, {})
    return settings


def save_tiny(family: str, sizes: dict[str, Any], folder: str, image: Any = None) -> Any:
    """With an image, the model also gets a tower, and a processor that can prepare that image."""
    kind = transformers.CONFIG_MAPPING[family]
    auto = transformers.AutoModelForImageTextToText if image else transformers.AutoModelForCausalLM
    config = kind(**tiny_settings(kind, sizes))
    with torch.device("meta"):
        count = auto.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float().eval()
    for weight in model.parameters():  # So that norms, biases and routers all matter.
        weight += 0.1 * torch.randn_like(weight)
    if image:
        fitting_processor(model, image).save_pretrained(folder)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def fitting_processor(model: Any, image: Any) -> Any:
    """Also gives the model's config the ids of the processor's tokens."""
    config, marks = model.config, {f"{name}_token": f"<{name}>" for name in MARKS.split()}
    processor = processor_for(config, marks, 4)
    texts = (str(getattr(x, "content", x)) for x in vars(processor).values())
    marks |= {f"own_{i}_token": x for i, x in enumerate(texts) if x[:1] in "<[" and len(x) < 30}
    inputs = processor_for(config, marks, 4)(
        images=[[image]], text=[str(processor.image_token)], return_tensors="pt"
    )
    taken = inspect.signature(model.base_model.get_image_features).parameters
    made = model.base_model.get_image_features(**{k: inputs[k] for k in taken if k in inputs})
    processor = processor_for(config, marks, made.pooler_output[0].shape[0])
    ids = processor(images=[[image]], text=[str(processor.image_token)])["input_ids"][0]
    for name in [x for x in vars(config) if x.endswith(("_token_id", "_token_index"))]:
        own = getattr(processor, name.rpartition("_")[0], None)
        token = processor.tokenizer.convert_tokens_to_ids(str(own)) if own else None
        setattr(config, name, token or VOCABULARY - 1)
    config.image_token_id = int(torch.as_tensor(ids).mode().values)
    return processor


def processor_for(config: Any, marks: dict[str, str], count: int) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(marks.values()))
    usual = {name: marks[name] for name in ("pad_token", "bos_token", "eos_token")}
    others = {name: text for name, text in marks.items() if name not in usual}
    tower = getattr(config, "vision_config", config)
    sizes = {name: getattr(tower, name, None) for name in ("patch_size", "temporal_patch_size")}
    sizes["merge_size"] = getattr(tower, "spatial_merge_size", None)
    family = transformers.CONFIG_MAPPING[RELATIVES.get(config.model_type, config.model_type)]
    images = transformers.IMAGE_PROCESSOR_MAPPING[family]["torchvision"]
    videos = transformers.VIDEO_PROCESSOR_MAPPING.get(family, {})
    if isinstance(side := getattr(tower, "image_size", None), int):
        for name in "size", "crop_size", "max_image_size":
            if (
                isinstance(own := getattr(images, name, None), dict)
                and len(own.keys() & {"shortest_edge", "longest_edge"}) < 2
            ):
                sizes[name] = dict.fromkeys(own, side)
        sizes["image_grid_pinpoints"] = config.image_grid_pinpoints = [[side, 2 * side]]
    given = {
        "image_processor": images(**{k: x for k, x in sizes.items() if x and hasattr(images, k)}),
        "tokenizer": transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, extra_special_tokens=others, **usual
        ),
        "video_processor": (videos.get("torchvision") or transformers.Qwen2VLVideoProcessor)(),
        "feature_extractor": transformers.Gemma3nAudioFeatureExtractor(),
        "patch_size": sizes["patch_size"],
        "img_size": side,
        "downsample_factor": getattr(config, "downsample_factor", 1),
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "vision_feature_select_strategy": getattr(
            config, "vision_feature_select_strategy", "default"
        ),
        "num_additional_image_tokens": int("clip" in tower.model_type),
        **dict.fromkeys(COUNTS, count),
    }
    given["image_processor"].image_seq_length = count
    kind = transformers.PROCESSOR_MAPPING[family]
    taken = inspect.signature(kind.__init__).parameters
    processor = kind(**{name: x for name, x in given.items() if name in taken})
    processor.chat_template = (
        "{% for m in messages %}{{ m.role }}: {% for x in m.content %}"
        f"{{{{ x.text if x.type == 'text' else '{processor.image_token}' }}}}"
        "{% endfor %}{% endfor %} assistant:"
    )
    return processor
