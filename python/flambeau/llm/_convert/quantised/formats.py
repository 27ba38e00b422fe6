"""The quantised formats of safetensors checkpoints: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4.

Each reader takes its tensors out of the checkpoint's, and yields the weights that they stand for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flambeau._errors import FormatError, UnsupportedError
from flambeau.llm._convert.quantised.stored import (
    Layout,
    Stored,
    join_bytes,
    mxfp4_scales,
    split_bytes,
)
from flambeau.llm._convert.quantised.weight import as_weight
from flambeau.llm._convert.scratch import Scratch

Tensors = dict[str, Tensor]
Config = dict[str, Any]
Weights = Iterator[tuple[str, Stored]]

# These say how to round activations and the KV cache, which Flambeau does in its own way.
_OF_ACTIVATIONS = tuple(
    f".{name}_{part}"
    for name in ("input", "output", "activation", "q", "k", "v", "kv")
    for part in ("scale", "zero_point")
)
_COMPRESSED = {"dense", "mixed-precision"} | {
    f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp4-pack", "mxfp8")
}


def take_settings(config: Any, folder: Path) -> Config | None:
    """Removes them from the config, so that transformers builds an ordinary model. Refuses a format
    that has no reader."""
    names = "quantization_config", "compression_config", "quantization"
    given = [vars(x).pop(name, None) for name in names for x in (config, config.get_text_config())]
    settings: Config = dict(next(filter(None, given), {}))
    if (folder / "hf_quant_config.json").exists():
        settings.setdefault("quant_method", "modelopt")
    if not settings:
        return None
    name = _name_of(settings)
    if name not in _READERS:
        raise UnsupportedError(
            f"the checkpoint is quantised by {name}, which Flambeau does not read. Take one in "
            "GPTQ, AWQ, compressed-tensors, FP8, MXFP4 or GGUF, or pass quantize with the model's "
            "original weights"
        )
    return {**settings, "quant_method": name}


def _name_of(settings: Config) -> str:
    """The format, with any variant of it that has another layout."""
    method = str(settings.get("quant_method") or ("gptq" if "desc_act" in settings else "")).lower()
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if not method:
        is_mlx = settings.keys() >= {"bits", "group_size"}
        return "modelopt" if "quant_algo" in settings else "MLX" if is_mlx else "an unnamed method"
    variants: set[Any] = set()
    if method == "gptq":
        variants = {_gptq_format(settings)} - {"gptq", "gptq_v2"}
        variants |= {"rotation"} if settings.get("rotation") else set()
    elif method == "awq":
        variants = {str(settings.get("version") or settings.get("format") or "gemm").lower()}
        variants -= {"gemm"}
    elif method == "compressed-tensors":
        parts = [settings, settings.get("sparsity_config") or {}, *_schemes(settings)]
        variants = {each.get("format") or "dense" for each in parts} - _COMPRESSED
        variants |= {"transforms"} if settings.get("transform_config") else set()
    return f"{method} with {', '.join(sorted(variants))}" if variants else method


def _gptq_format(settings: Config) -> str:
    usual = "marlin" if settings.get("is_marlin_format") else "gptq"
    return str(settings.get("checkpoint_format") or settings.get("format") or usual).lower()


def _schemes(settings: Config) -> list[Config]:
    return [x for x in (settings.get("config_groups") or {}).values() if isinstance(x, dict)]


def read_weights(tensors: Tensors, settings: Config, scratch: Scratch, has_conv1d: bool) -> Tensors:
    """Replaces the parts of each quantised weight with that weight.

    GPT-2's `Conv1D` layers hold their weights transposed, but are packed as other layers are.
    """
    method = settings["quant_method"]
    rest = {name: x for name, x in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    weights, orders = {}, dict[bytes, Tensor]()
    try:
        for name, stored in _READERS[method](rest, settings):
            if stored.places is not None:  # Layers with one input have one order, and share it.
                places = orders.setdefault(stored.places.numpy().tobytes(), stored.places)
                stored = Stored(stored.layout, stored.parts, places)
            _check_sizes(name, stored)
            is_conv1d = has_conv1d and method in ("gptq", "awq") and not name.startswith("lm_head")
            weights[name] = as_weight(stored, scratch, is_transposed=method == "mxfp4" or is_conv1d)
    except KeyError as error:
        raise FormatError(f"the {method} checkpoint lacks {error}") from None
    if not weights and len(rest) == len(tensors):
        raise UnsupportedError(
            f"config.json says that the checkpoint is quantised by {method}, but it has none of "
            "that format's tensors"
        )
    return {**rest, **weights}


def _check_sizes(name: str, stored: Stored) -> None:
    layout, (codes, *others) = stored.layout, stored.parts
    expected = (*codes.shape[:-1], math.ceil(layout.depth / layout.block))
    if codes.shape[-1] * layout.codes_in_byte < layout.depth or any(
        x.shape != expected for x in others
    ):
        raise FormatError(f"the scales or zero points of {name} do not fit its shape")


def _stems(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row of little-endian words."""
    data = words.contiguous().view(torch.uint8)
    if bits in (4, 8):
        return (split_bytes(data) if bits == 4 else data)[..., :count]
    each = np.unpackbits(data.numpy(), -1, count * bits, "little")
    codes = np.packbits(each.reshape(*each.shape[:-1], count, bits), -1, "little")
    return torch.from_numpy(codes[..., 0])


def _integers(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    block: int,
    groups: Tensor | None = None,
) -> Stored:
    """The codes and the zeros are unsigned. `groups` has each column's block, with act-order."""
    depth, places = codes.shape[-1], None
    if groups is not None and not torch.equal(groups.long(), torch.arange(depth) // block):
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order].long(), torch.arange(depth) // block):
            raise UnsupportedError("the checkpoint's groups of columns differ in size")
        codes, places = codes[..., order], order.argsort().int()[None]
    stored_bits, middle = 4 if bits <= 4 else 8, 1 << (bits - 1)
    bias = 1 << (stored_bits - 1)
    codes = codes + (bias - middle)
    parts = [join_bytes(codes) if stored_bits == 4 else codes, scales]
    if zeros is not None and bool((zeros != middle).any()):
        parts.append((zeros.int() - middle).to(torch.int8))
    layout = Layout(f"i{stored_bits}", bias, depth, block, has_zeros=len(parts) == 3)
    return Stored(layout, parts, places)


def _block_length(length: int, count: int, declared: Iterable[Any]) -> int:
    """How long each of `count` blocks is. The last may be short, so the config has the first
    say."""
    fitting = [x for x in declared if isinstance(x, int) and x > 0 and -(-length // x) == count]
    return length if count == 1 else 1 if count == length else (*fitting, -(-length // count))[0]


def _gptq(tensors: Tensors, settings: Config) -> Weights:
    for stem in _stems(tensors, ".qweight"):
        words, zeros, scales = (tensors.pop(f"{stem}.{x}") for x in ("qweight", "qzeros", "scales"))
        groups, rows = tensors.pop(f"{stem}.g_idx", None), scales.shape[1]
        bits = 8 * zeros.itemsize * zeros.shape[1] // rows  # It may differ between layers.
        depth = 8 * words.itemsize * len(words) // bits if groups is None else len(groups)
        # Version 1 stores each zero point less one, which it subtracts from whole words.
        is_first = _gptq_format(settings) == "gptq"
        if is_first and bits != 3:
            zeros = zeros + sum(1 << k for k in range(0, 8 * zeros.itemsize, bits))
        zeros = _unpack(zeros, bits, rows).T
        zeros = (zeros + 1) % 8 if is_first and bits == 3 else zeros
        block = _block_length(depth, len(scales), [settings.get("group_size")])
        codes = _unpack(words.T, bits, depth)
        yield f"{stem}.weight", _integers(codes, bits, scales.T, zeros, block, groups)


def _awq(tensors: Tensors, settings: Config) -> Weights:
    def unpack(words: Tensor) -> Any:
        """A word has the even ones of its eight rows, and then the odd ones."""
        codes = _unpack(words, 4, 8 * words.shape[1])
        return codes.unflatten(1, (-1, 2, 4)).mT.flatten(1).T

    if settings.get("bits", 4) != 4:
        raise UnsupportedError(f"the checkpoint is quantised by awq with {settings['bits']} bits")
    for stem in _stems(tensors, ".qweight"):
        words, zeros, scales = (tensors.pop(f"{stem}.{x}") for x in ("qweight", "qzeros", "scales"))
        block = _block_length(len(words), len(scales), [settings.get("group_size")])
        yield f"{stem}.weight", _integers(unpack(words), 4, scales.T, unpack(zeros), block)


def _for_each_row(grid: Tensor, shape: torch.Size, heights: list[Any]) -> Tensor:
    """Scales or zero points, for a tensor, for its rows or for blocks of rows, repeated for
    each."""
    if grid.ndim < len(shape):
        is_by_row = grid.shape == shape[:-1]
        grid = grid[..., None] if is_by_row else grid.reshape(*shape[:-2], 1, 1)
    height = _block_length(shape[-2], grid.shape[-2], heights)
    return grid.repeat_interleave(height, -2)[..., : shape[-2], :]


def _bytes(tensors: Tensors, name: str, scales: Tensor, blocks: list[Any]) -> Stored:
    """An int8 or float8 weight. `blocks` are the heights and widths that the config declares."""
    weight, zeros = tensors.pop(name), tensors.pop(f"{name}_zero_point", None)
    if scales.itemsize == 1:
        scales = torch.exp2(scales.view(torch.uint8).float() - 127)
    heights, widths = [x[0] for x in blocks], [x[1] for x in blocks]
    scales = _for_each_row(scales, weight.shape, heights)
    block = _block_length(weight.shape[-1], scales.shape[-1], widths)
    codes = weight.view(torch.uint8)
    if weight.dtype == torch.int8:
        zeros = None if zeros is None else _for_each_row(zeros.int() + 128, weight.shape, heights)
        return _integers(codes ^ 128, 8, scales, zeros, block, tensors.pop(f"{name}_g_idx", None))
    if weight.dtype != torch.float8_e4m3fn or (zeros is not None and zeros.float().any()):
        raise UnsupportedError(f"{name} is quantised to {weight.dtype}, in a form that is not read")
    return Stored(Layout("fp8", 0, weight.shape[-1], block), [codes, scales])


def _fp8(tensors: Tensors, settings: Config) -> Weights:
    blocks = [settings.get("weight_block_size") or (0, 0)]
    for suffix in "_scale_inv", "_scale":
        for name in _stems(tensors, suffix):
            if name in tensors and tensors[name].dtype == torch.int8:
                raise UnsupportedError(f"the checkpoint is quantised by fp8 with fp4, as in {name}")
            if name in tensors:
                scales = tensors.pop(name + suffix)
                divides = settings.get("weight_scale_semantics") == "inverse"  # As in GPTQModel.
                yield name, _bytes(tensors, name, 1 / scales.float() if divides else scales, blocks)


def _fp4(pairs: Tensor, exponents: Tensor) -> Stored:
    return Stored(Layout("fp4", 0, 2 * pairs.shape[-1], 32), [pairs, mxfp4_scales(exponents)])


def _mxfp4(tensors: Tensors, _settings: Config) -> Weights:
    for name in _stems(tensors, "_blocks"):
        yield name, _fp4(tensors.pop(f"{name}_blocks").flatten(-2), tensors.pop(f"{name}_scales"))


def _compressed_tensors(tensors: Tensors, settings: Config) -> Weights:
    schemes = [x["weights"] for x in _schemes(settings) if x.get("weights")]
    blocks = [x.get("block_structure") or (1, x.get("group_size")) for x in schemes]
    blocks = [tuple(map(int, x.split("x"))) if isinstance(x, str) else x for x in blocks]
    for name in (f"{stem}.weight" for stem in _stems(tensors, ".weight_scale")):
        scales, words = tensors.pop(f"{name}_scale"), tensors.pop(f"{name}_packed", None)
        if words is None:
            yield name, _bytes(tensors, name, scales, blocks)
        elif words.dtype == torch.uint8:
            yield name, _fp4(words, scales)
        else:
            shape = torch.Size(tensors.pop(f"{name}_shape").tolist())
            bits = min(
                (x["num_bits"] for x in schemes),
                key=lambda bits: abs(math.ceil(shape[-1] * bits / 32) - words.shape[-1]),
            )
            heights, zeros = [x[0] for x in blocks], tensors.pop(f"{name}_zero_point", None)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _unpack(zeros.mT, bits, shape[-2]).mT
            elif zeros is not None:
                zeros = _for_each_row(zeros.int() + (1 << (bits - 1)), shape, heights)
            scales = _for_each_row(scales, shape, heights)
            block = _block_length(shape[-1], scales.shape[-1], [x[1] for x in blocks])
            codes, groups = _unpack(words, bits, shape[-1]), tensors.pop(f"{name}_g_idx", None)
            yield name, _integers(codes, bits, scales, zeros, block, groups)


_READERS: dict[str, Callable[[Tensors, Config], Weights]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
