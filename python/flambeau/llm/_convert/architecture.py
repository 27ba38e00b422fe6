"""Finds what kind of model a checkpoint holds, and transformers' class for it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from flambeau._errors import UnsupportedError
from flambeau.llm._convert.library import library, reading
from flambeau.llm._hub import Checkpoint, modules_in, weight_files


def config_in(folder: Path) -> Any:
    with reading(folder / "config.json"):
        return library.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def takes_speech(config: Any) -> bool:
    return bool(config.model_type == "whisper")


def has_images(checkpoint: Checkpoint) -> bool:
    """Whether it has a vision tower, and a processor for it."""
    folder = checkpoint.model_folder
    if folder.is_file() or not any(folder.glob("*processor_config.json")):
        return False
    return type(config_in(folder)) in library.AutoModelForImageTextToText._model_mapping


def encoder_class(checkpoint: Checkpoint) -> Any:
    """The class of an embedding model, a reranker or a classifier. None if the model generates."""
    folder = checkpoint.model_folder
    if folder.is_file():
        return None
    weight_files(folder)  # A folder without weights gets that message first.
    config, auto = config_in(folder), library.AutoModel
    name = (config.architectures or [""])[0]
    is_masked = type(config) in library.AutoModelForMaskedLM._model_mapping
    is_encoder = is_masked and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    )
    if name.endswith("ForSequenceClassification"):
        auto = library.AutoModelForSequenceClassification
    elif not modules_in(folder) and not (
        is_encoder and re.search("(?<!LMHead)Model$|MaskedLM$|PreTraining$|^$", name)
    ):
        return None
    elif config.is_encoder_decoder or name.endswith("EncoderModel"):
        auto = library.AutoModelForTextEncoding
    if type(config) not in auto._model_mapping:
        raise UnsupportedError(f"a {config.model_type} model does not encode text")
    kind = auto._model_mapping[type(config)]
    return kind[0] if isinstance(kind, tuple) else kind


def generator_class(config: Any, with_images: bool = False) -> tuple[Any, Any]:
    """Returns the model's class, and the part of the configuration that the class takes."""
    auto = library.AutoModelForCausalLM
    if takes_speech(config):
        auto = library.AutoModelForSpeechSeq2Seq
    elif config.is_encoder_decoder:
        auto = library.AutoModelForSeq2SeqLM
    if with_images or type(config) not in auto._model_mapping:
        auto = library.AutoModelForImageTextToText
    if type(config) not in auto._model_mapping:
        raise UnsupportedError(f"a {config.model_type} model does not generate text from text")
    kind = auto._model_mapping[type(config)]
    is_text_alone = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_alone else config
