"""A GGUF file. transformers reads its config and its tokenizer, and knows its tensors' names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils

from flambeau._errors import UnsupportedError
from flambeau.llm._convert.quantised import gguf_blocks
from flambeau.llm._convert.quantised.weight import as_weight
from flambeau.llm._convert.scratch import stored_as

_library: Any = modeling_gguf_pytorch_utils
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROPE_DIVISORS = "rope_freqs.weight"
# Keys of the metadata that transformers passes over for some architectures, with their attributes.
_SIZES = {
    "attention.key_length": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


class GgufFile:
    def __init__(self, path: Path, scratch: Path) -> None:
        self._reader, self._scratch = gguf.GGUFReader(path, "c"), scratch
        if self._reader.byte_order != "I":
            raise UnsupportedError(f"{path} is big-endian")
        if (self._get("split.count") or 1) > 1:
            raise UnsupportedError(
                f"{path} is one of several parts; merge them by llama-gguf-split"
            )
        self._architecture = self._get("general.architecture")
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self._divisors = self._tensors.pop(_ROPE_DIVISORS, None)

    def _get(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return None if field is None else field.contents()

    def _of_model(self, key: str) -> Any:
        return self._get(f"{self._architecture}.{key}")

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.ggml.tokens" in self._reader.fields

    def complete_config(self, config: Any) -> None:
        for key, name in _SIZES.items():
            if size := self._of_model(key):
                setattr(config, name, size)
        rope = getattr(config, "rope_parameters", None) or {}
        rope = rope.get("full_attention", rope)
        kind = self._of_model("rope.scaling.type") or "none"
        if kind == "none" or rope.get("rope_type") != "default":
            return
        if kind not in ("linear", "yarn"):
            raise UnsupportedError(f"the GGUF file scales RoPE by {kind}")
        rope.update(rope_type=kind, factor=self._of_model("rope.scaling.factor"))
        if original := self._of_model("rope.scaling.original_context_length"):
            rope.update(original_max_position_embeddings=original)

    def complete_model(self, model: Any) -> None:
        """Llama 3's scaling of RoPE is stored as a divisor for each frequency."""
        if self._divisors is not None:
            for name, buffer in model.named_buffers():
                if name.endswith("inv_freq"):
                    buffer.copy_(buffer / torch.from_numpy(self._divisors.data))
        ends = (self._get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
        known = model.generation_config.eos_token_id
        stops = [*(known if isinstance(known, list) else [known]), *ends]
        model.generation_config.eos_token_id = [x for x in dict.fromkeys(stops) if x is not None]

    def weights(self, kind: Any, config: Any) -> dict[str, Tensor]:
        """Under transformers' names. A tensor that has none there keeps its own.

        llama.cpp reorders the rows of some matrices, splits some, and transposes some. transformers
        undoes that on arrays of floats. It is given each row's number in place of the row, and the
        numbers that it returns say which stored rows make up each weight.
        """
        processors = _library.TENSOR_PROCESSORS
        processor = processors.get(self._architecture, _library.TensorProcessor)(config.to_dict())
        with torch.device("meta"):
            names = _library.get_gguf_hf_weights_map(kind(config), processor)
        matrices = [
            x for x in self._tensors.values() if x.tensor_type.name != "F32" and x.data.ndim > 1
        ]
        starts = np.cumsum([0, *(x.data[..., 0].size for x in matrices)])
        positions = {x.name: i for i, x in enumerate(matrices)}
        made: dict[str, Any] = {"tensors": {}}
        for name, tensor in self._tensors.items():
            if (i := positions.get(name)) is not None:
                given = np.arange(starts[i], starts[i + 1]).reshape(*tensor.data.shape[:-1], 1)
            else:
                given = gguf.dequantize(tensor.data, tensor.tensor_type)
            weights, name, _ = processor.process(
                weights=given, name=name, tensor_key_mapping=names, parsed_parameters=made
            )
            if name is not None:
                made["tensors"][names.get(name, name)] = torch.from_numpy(weights)
        return {
            name: x if x.is_floating_point() else self._gather(x.numpy(), matrices, starts)
            for name, x in made["tensors"].items()
        }

    def _gather(self, numbers: Any, matrices: list[Any], starts: Any) -> Tensor:
        is_transposed = numbers.shape[-1] != 1
        numbers = numbers[..., 0, :] if is_transposed else numbers[..., 0]
        owners = np.searchsorted(starts, numbers, "right") - 1
        sources = {i: matrices[i] for i in np.unique(owners)}
        types = {x.tensor_type for x in sources.values()}
        kind = next(iter(types))
        is_kept = len(types) == 1 and kind.name in (*gguf_blocks.TYPES, *_FLOATS)
        rows: Any = None
        for i, source in sources.items():
            data = source.data if is_kept else gguf.dequantize(source.data, source.tensor_type)
            data = data.reshape(-1, data.shape[-1])
            if np.array_equal(numbers.ravel(), np.arange(starts[i], starts[i + 1])):
                rows = data.reshape(*numbers.shape, -1)
                continue
            rows = np.empty((*numbers.shape, data.shape[-1]), data.dtype) if rows is None else rows
            rows[owners == i] = data[numbers[owners == i] - starts[i]]
        values = torch.from_numpy(rows)
        if is_kept and kind.name in gguf_blocks.TYPES:
            blocks = values.unflatten(-1, (-1, gguf.GGML_QUANT_SIZES[kind][1]))
            stored = gguf_blocks.read_blocks(kind.name, blocks)
            return as_weight(stored, self._scratch, is_transposed)
        values = values.view(_FLOATS[kind.name]) if is_kept else values
        return stored_as(values.mT if is_transposed else values, values.dtype, self._scratch)
