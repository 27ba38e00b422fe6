"""A GGUF file's tensors, as the weights of a transformers model."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils

from flambeau.llm._convert.quantised import gguf_blocks
from flambeau.llm._convert.quantised.gguf_metadata import ROPE_TENSORS
from flambeau.llm._convert.quantised.weight import as_weight
from flambeau.llm._convert.scratch import Scratch

_library: Any = modeling_gguf_pytorch_utils
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_weights(
    reader: gguf.GGUFReader, architecture: str, empty_model: Any, scratch: Scratch
) -> dict[str, Tensor]:
    """Under transformers' names. A tensor that has none there keeps its own.

    llama.cpp reorders the rows of some matrices, splits some, and transposes some. transformers
    undoes that on arrays of floats. It is given each row's number in place of the row, and the
    numbers that it returns say which stored rows make up each weight.
    """
    kind = _library.TENSOR_PROCESSORS.get(architecture, _library.TensorProcessor)
    processor = kind(empty_model.config.to_dict())
    names = _library.get_gguf_hf_weights_map(empty_model, processor)
    tensors = [x for x in reader.tensors if x.name not in ROPE_TENSORS]
    matrices = [x for x in tensors if x.data.ndim > 1 and len(x.data) > 1]
    starts = np.cumsum([0, *(x.data[..., 0].size for x in matrices)])
    positions = {x.name: i for i, x in enumerate(matrices)}
    made: dict[str, Any] = {"tensors": {}}
    for tensor in tensors:
        if (i := positions.get(tensor.name)) is not None:
            given = np.arange(starts[i], starts[i + 1]).reshape(*tensor.data.shape[:-1], 1)
        else:
            given = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1)
        weights, name, _ = processor.process(
            weights=given, name=tensor.name, tensor_key_mapping=names, parsed_parameters=made
        )
        if name is not None:
            made["tensors"][names.get(name, name)] = torch.from_numpy(weights)
    return {
        name: x if x.is_floating_point() else _gather(x.numpy(), matrices, starts, scratch)
        for name, x in made["tensors"].items()
    }


def _gather(numbers: Any, matrices: list[Any], starts: Any, scratch: Scratch) -> Tensor:
    """The weight with these rows. `starts` has the number of each matrix's first row."""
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
        return as_weight(gguf_blocks.read_blocks(kind.name, blocks), scratch, is_transposed)
    values = values.view(_FLOATS[kind.name]) if is_kept else values
    return scratch.copy(values.mT if is_transposed else values)
