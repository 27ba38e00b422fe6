"""Tiny language models with random weights, and tokenizers for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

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
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_nope_head_dim": 20, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 12, "head_dim": 8, "num_key_value_heads": 4}
DELTA = {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
TEMPLATE = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ mood }}{% endif %}"
)
END = 256
"""The byte tokenizer's special token."""


def tiny_decoder(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**TINY, **changes})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_tiny(folder, family, **changes):
    model = tiny_decoder(family, **changes)
    model.save_pretrained(folder)
    return model


def random_ids(*lengths, vocabulary=256):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, vocabulary, (n,), generator=generator).tolist() for n in lengths]


def logits_of(llm, ids):
    """After each token, from one step."""
    cache = llm.new_cache(len(ids))
    return torch.from_numpy(llm.forward(cache, {cache.add(): ids}, every=True))


def greedy(model, ids, count, **options):
    """transformers' new tokens."""
    options = {"eos_token_id": None, "forced_eos_token_id": None, **options}
    made = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return made[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()


def byte_tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, eos_token="<end>"
    )


def sentencepiece_tokenizer():
    """Spaces are part of the pieces, other characters fall back to bytes, and BOS is added."""
    pieces = ["<unk>", "<s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
