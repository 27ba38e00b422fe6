"""What a GGUF file's metadata says of the model and its tokenizer, and transformers passes over."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import gguf
import torch

from flambeau._errors import UnsupportedError

# For any other, transformers would fill in settings that the file's model may not have.
_ARCHITECTURES = (
    "llama",
    "qwen2",
    "qwen2moe",
    "qwen3",
    "qwen3moe",
    "gemma2",
    "gemma3",
    "phi3",
    "gpt2",
)
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
# From keys of the metadata to attributes of a config, and to keys of its RoPE parameters.
_SIZES = {
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_SCALING = {
    "scale_linear": "factor",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.attn_factor": "attention_factor",
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_beta_slow": "beta_slow",
}
# The two models of 27B scale their queries by another number than head_dim. A file does not say so.
_LARGEST_GEMMAS = ("gemma2", 46), ("gemma3", 62)
# A file may name only the token that ends a document, and not the one that ends a turn.
_ENDS = (
    "<end_of_turn>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
_LLAMA_3_SPLITS = "llama3", "llama-v3", "llama-bpe"
_PLAIN_SPLITS = None, "default", "gpt-2", "smollm"


class Metadata:
    def __init__(self, reader: gguf.GGUFReader, path: Path) -> None:
        """Refuses a file that cannot be read rightly."""
        self._reader, self._path = reader, path
        self._rope = [
            next((torch.from_numpy(x.data) for x in reader.tensors if x.name == name), None)
            for name in ROPE_TENSORS
        ]
        self.architecture = self._get("general.architecture")
        if reader.byte_order != "I":
            raise UnsupportedError(f"{path} is big-endian")
        if (self._get("split.count") or 1) > 1:
            raise UnsupportedError(f"{path} is one of several parts; join them by llama-gguf-split")
        is_mixtral = self.architecture == "llama" and self._of_model("expert_count")
        if self.architecture not in _ARCHITECTURES or is_mixtral:
            raise UnsupportedError(
                f"{path} holds a {'mixtral' if is_mixtral else self.architecture} model, which is "
                f"read only from safetensors; GGUF is read for {', '.join(_ARCHITECTURES)}"
            )

    def _get(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    def _of_model(self, key: str) -> Any:
        return self._get(f"{self.architecture}.{key}")

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.ggml.tokens" in self._reader.fields

    def complete_config(self, config: Any) -> None:
        for key, name in _SIZES.items():
            if size := self._of_model(key):
                setattr(config, name, size)
        if (self.architecture, config.num_hidden_layers) in _LARGEST_GEMMAS:
            config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads
        if rope := getattr(config, "rope_parameters", None):
            self._complete_rope(config, rope.get("full_attention", rope))
            if (base := self._of_model("rope.freq_base_swa")) and "sliding_attention" in rope:
                rope["sliding_attention"]["rope_theta"] = base

    def _complete_rope(self, config: Any, rope: dict[str, Any]) -> None:
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        if (rotated := self._of_model("rope.dimension_count") or head_dim) != head_dim:
            rope["partial_rotary_factor"] = rotated / head_dim
        given = {name: x for key, name in _SCALING.items() if (x := self._of_model(f"rope.{key}"))}
        kind = self._of_model("rope.scaling.type") or ("linear" if "factor" in given else "none")
        _, long, short = self._rope
        if long is not None and short is not None:
            kind = "longrope"
            given.update(long_factor=long.tolist(), short_factor=short.tolist())
            config.original_max_position_embeddings = given["original_max_position_embeddings"]
        elif kind not in ("none", "linear", "yarn"):
            raise UnsupportedError(f"{self._path} scales RoPE by {kind}")
        if kind != "none":
            rope.update(given, rope_type=kind)

    def complete_model(self, model: Any) -> None:
        """Llama 3's scaling of RoPE is stored as a divisor for each frequency."""
        for name, buffer in model.named_buffers():
            if name.endswith("inv_freq") and self._rope[0] is not None:
                buffer.copy_(buffer / self._rope[0])

    def complete_tokenizer(self, tokenizer: Any) -> None:
        inner, split = tokenizer.backend_tokenizer, self._get("tokenizer.ggml.pre")
        if split in _LLAMA_3_SPLITS:
            inner.model.ignore_merges = True
            if self._get("tokenizer.ggml.add_bos_token") is None:
                tokenizer.add_bos_token = True
        elif split not in _PLAIN_SPLITS and type(inner.pre_tokenizer).__name__ == "ByteLevel":
            warnings.warn(
                f"transformers does not know how '{split}' splits words, so the tokens of a text "
                f"may differ from those that the model in {self._path} was trained on",
                stacklevel=1,
            )

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        named = [self._get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        added = tokenizer.get_added_vocab() if tokenizer else {}
        return [x for x in dict.fromkeys([*named, *map(added.get, _ENDS)]) if x is not None]
