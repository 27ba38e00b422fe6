"""Loads a transformers model over a checkpoint's memory-mapped files, and its tokenizer."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from flambeau._errors import FormatError, UnsupportedError
from flambeau.llm._convert.architecture import config_in, encoder_class, generator_class
from flambeau.llm._convert.library import library, reading
from flambeau.llm._convert.quantised import formats
from flambeau.llm._convert.quantised.weight import QuantisedWeight
from flambeau.llm._convert.scratch import Scratch
from flambeau.llm._convert.tokenizer import text_assets
from flambeau.llm._convert.weights import MappedWeight
from flambeau.llm._hub import ADAPTER_WEIGHTS, VOCABULARIES, Checkpoint, weight_files

# Heads for other tasks, and vision and audio towers, which text does not pass through.
_OTHER_PART = re.compile(
    r"(model\.)?(\w+_head|score|classifier|pooler|mtp|connector|visual|multi_modal_projector"
    r"|(embed_)?(vision|audio)\w*)(?=\.)"
)
# What an encoder was pretrained with.
_PRETRAINING_PART = re.compile(r"(\w+\.pooler|head|cls|decoder|vocab_\w+)(?=\.)")
# Older versions of transformers saved these masks and tables, which a model makes for itself.
_STORED_BUFFER = re.compile(
    r"\.((attn|attention)\.(masked_)?bias|causal_mask|inv_freq|position_ids|_float_tensor|version)$"
)


def load_processor(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.model_folder
    with reading(f"the processor in {folder}"):
        return library.AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def load(
    checkpoint: Checkpoint, dtype: str | None, scratch: Scratch, processor: Any = None
) -> tuple[Any, dict[str, str]]:
    """Returns the model, and the assets that hold its tokenizer. With a processor, it takes
    images."""
    if checkpoint.folder.is_file():
        return _load_gguf(checkpoint.folder, dtype, scratch)
    folder = checkpoint.model_folder
    files = weight_files(folder)
    config = config_in(folder)
    with reading(folder / "config.json"):
        quantised = formats.take_settings(config, folder)
    if not (kind := encoder_class(checkpoint)):
        kind, config = generator_class(config, with_images=processor is not None)
    tensors = {}
    for name in files:
        with reading(folder / name):
            tensors.update(safetensors.torch.load_file(folder / name))
    if quantised:
        with reading(f"the {quantised['quant_method']} weights in {folder}"):
            layers = {type(x).__name__ for x in _without_weights(kind, config).modules()}
            tensors = formats.read_weights(tensors, quantised, scratch, "Conv1D" in layers)
    model = _model_of(
        kind, config, {key: _mapped(x, dtype, scratch) for key, x in tensors.items()}, folder
    )
    if (folder / "generation_config.json").exists():
        with reading(f"the model in {folder}"):
            model.generation_config = library.GenerationConfig.from_pretrained(folder)
    if checkpoint.base or any(folder.glob("adapter_model.*")):
        _add_adapter(model, checkpoint.folder)
    # An adapter that has no tokenizer takes its base model's.
    folders = [x for x in checkpoint if x and any((x / name).exists() for name in VOCABULARIES)]
    tokenizer = _tokenizer_in(folders[0]) if folders else None
    return model.eval().requires_grad_(False), text_assets(tokenizer, processor)


def _load_gguf(path: Path, dtype: str | None, scratch: Scratch) -> tuple[Any, dict[str, str]]:
    if not importlib.util.find_spec("gguf"):
        raise UnsupportedError(f"{path} needs the package gguf: pip install gguf")
    from gguf import GGUFReader

    from flambeau.llm._convert.quantised import gguf_metadata, gguf_tensors

    # transformers would also read the files that lie beside it, so it gets a folder of its own.
    with reading(path), tempfile.TemporaryDirectory(dir=scratch.folder) as folder:
        reader, link = GGUFReader(path, "c"), Path(folder, "model.gguf")
        metadata = gguf_metadata.Metadata(reader, path)
        link.symlink_to(path)
        config = library.AutoConfig.from_pretrained(folder, gguf_file=link.name)
        metadata.complete_config(config)
        kind, config = generator_class(config)
        empty = _without_weights(kind, config)
        tensors = gguf_tensors.read_weights(reader, metadata.architecture, empty, scratch)
        model = _model_of(
            kind, config, {key: _mapped(x, dtype, scratch) for key, x in tensors.items()}, path
        )
        metadata.complete_model(model)
        tokenizer = None
        if metadata.has_tokenizer:
            tokenizer = library.AutoTokenizer.from_pretrained(folder, gguf_file=link.name)
            metadata.complete_tokenizer(tokenizer)
        model.generation_config.eos_token_id = metadata.stop_tokens(tokenizer)
    return model.eval().requires_grad_(False), text_assets(tokenizer)


def _without_weights(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def _model_of(kind: Any, config: Any, weights: dict[str, torch.Tensor], source: Path) -> Any:
    # A bare encoder's own pooler is not used, and many checkpoints lack it.
    has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    with reading(f"the model in {source}"):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **({"add_pooling_layer": False} if has_pooler else {}),
        )
    _require_all_fit(report, source, "config.json" if source.is_dir() else "its metadata")

    # GPTQ's packers give every layer a bias, which is zero if the model has none. Loading may
    # rename it, but keeps its numbers and its layer's own name.
    def kept(name: str) -> tuple[str, ...]:
        return (*re.findall(r"\.\d+", name), *name.split(".")[-2:])

    biases = {name: bool(x.any()) for name, x in weights.items() if name.endswith(".bias")}
    idle = set(map(kept, biases)) - {kept(name) for name in biases if biases[name]}
    _require_all_used(model, [x for x in report["unexpected_keys"] if kept(x) not in idle], source)
    return model


def _add_adapter(model: Any, folder: Path) -> None:
    if not library.utils.is_peft_available():
        raise UnsupportedError(f"the adapter in {folder} needs peft: pip install peft")
    with reading(f"the adapter in {folder}"):
        stored = safetensors.torch.load_file(folder / ADAPTER_WEIGHTS)
        # peft saves DoRA's magnitudes under a shorter name than transformers looks for.
        weights = {
            re.sub("(magnitude_vector)$", r"\1.weight", name): x for name, x in stored.items()
        }
        report = model.load_adapter(
            str(folder), adapter_state_dict=weights, ignore_mismatched_sizes=True
        ).to_dict()
    if getattr(model.peft_config["default"], "alora_invocation_tokens", None):
        raise UnsupportedError(f"the adapter in {folder} applies only after its invocation tokens")
    _require_all_used(model, report["unexpected_keys"], folder)
    _require_all_fit(report, folder, "adapter_config.json")


def _require_all_fit(report: dict[str, Any], folder: Path, config: str) -> None:
    if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
        raise FormatError(f"{folder}: the shapes of {_some(misfits)} do not fit {config}")
    if report["missing_keys"]:
        raise FormatError(f"{folder} lacks the weights {_some(sorted(report['missing_keys']))}")


def _require_all_used(model: Any, unused: Iterable[str], folder: Path) -> None:
    """A tensor that is left out, such as a scale or a bias, would change the answers."""
    modules = dict(model.named_modules())

    def is_harmless(name: str) -> bool:
        part = _OTHER_PART.match(name) or (
            not model.can_generate() and _PRETRAINING_PART.match(name)
        )
        return bool(part and part[0] not in modules) or bool(_STORED_BUFFER.search(name))

    if names := sorted(name for name in unused if not is_harmless(name)):
        raise UnsupportedError(
            f"{folder} has tensors that {type(model).__name__} has no place for: {_some(names)}"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _mapped(x: torch.Tensor, dtype: str | None, scratch: Scratch) -> torch.Tensor:
    if not x.is_floating_point() or isinstance(x, QuantisedWeight):
        return x
    if x.ndim < 2:
        return x.float()
    wanted = getattr(torch, dtype) if dtype else x.dtype if x.itemsize == 2 else torch.float32
    return MappedWeight(x if x.dtype == wanted else scratch.copy(x, wanted), scratch)


def _tokenizer_in(folder: Path) -> Any:
    with reading(f"the tokenizer in {folder}"):
        return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
