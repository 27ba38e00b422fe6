"""Has transformers build a model over the mapped files of a checkpoint, and read a tokenizer."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from flambeau._errors import Error, FormatError, UnsupportedError
from flambeau.llm._convert.weights import MappedWeight, stored_as
from flambeau.llm._hub import Checkpoint, weight_files

library: Any = transformers  # Its annotations do not cover these calls.


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Those of transformers and safetensors have no common base.
        raise FormatError(f"cannot read {what}: {first_line(error)}") from error


def load_model(checkpoint: Checkpoint, dtype: str | None, scratch: Path) -> Any:
    folder = checkpoint.base or checkpoint.folder
    with _reading(folder / "config.json"):
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind, config = _class_for(config)
    weights = {}
    for name in weight_files(folder):
        with _reading(folder / name):
            tensors = safetensors.torch.load_file(folder / name)
        weights.update({key: _mapped(x, dtype, scratch) for key, x in tensors.items()})
    with _reading(f"the model in {folder}"):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if (folder / "generation_config.json").exists():
            model.generation_config = library.GenerationConfig.from_pretrained(folder)
    if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
        raise FormatError(f"{folder}: the shapes of {_some(misfits)} do not fit config.json")
    if report["missing_keys"]:
        raise FormatError(f"{folder} lacks the weights {_some(sorted(report['missing_keys']))}")
    if (checkpoint.folder / "adapter_config.json").exists() and (
        checkpoint.base or library.utils.is_peft_available()
    ):
        with _reading(f"the adapter in {checkpoint.folder}"):
            model.load_adapter(str(checkpoint.folder))
    return model.eval().requires_grad_(False)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _class_for(config: Any) -> tuple[Any, Any]:
    """With the part of the configuration that it takes."""
    if packed := getattr(config, "quantization_config", None):
        method = packed.get("quant_method", "bitsandbytes")
        raise UnsupportedError(
            f"the checkpoint is quantised already, by {method}; "
            "take the model's original weights, and pass quantize"
        )
    auto = library.AutoModelForCausalLM
    if config.model_type == "whisper":
        auto = library.AutoModelForSpeechSeq2Seq
    elif config.is_encoder_decoder:
        auto = library.AutoModelForSeq2SeqLM
    if type(config) not in auto._model_mapping:
        raise UnsupportedError(f"a {config.model_type} model does not generate text from text")
    kind = auto._model_mapping[type(config)]
    is_text_alone = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_alone else config


def _mapped(x: torch.Tensor, dtype: str | None, scratch: Path) -> torch.Tensor:
    if not x.is_floating_point():
        return x
    if x.ndim < 2:
        return x.float()
    wanted = getattr(torch, dtype) if dtype else x.dtype if x.itemsize == 2 else torch.float32
    return MappedWeight(x if x.dtype == wanted else stored_as(x, wanted, scratch), scratch)


def text_assets(folder: Path) -> dict[str, str]:
    """The JSON of the `tokenizers` library, and what a chat template needs; or nothing."""
    names = "tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json"
    if not any((folder / name).exists() for name in names):
        return {}
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return {}
    templates = tokenizer.chat_template or {}
    variables = dict(tokenizer.special_tokens_map)
    if getattr(tokenizer, "sanitize_control_tokens", False):
        variables["sanitize_control_tokens"] = True
    settings = {
        "templates": {"default": templates} if isinstance(templates, str) else templates,
        "variables": variables,
    }
    return {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str(),
        "text.json": json.dumps(settings),
    }
