"""Finds a checkpoint's files, and downloads those that are needed."""

from __future__ import annotations

import json
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flambeau._disk_cache import stamp
from flambeau._errors import Error, FormatError, InputError
from flambeau.llm._extras import needing

_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODULES = "modules.json"
"""It lists the steps of a model of sentence-transformers."""
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_BUT_GGUF = "unless you name a GGUF file: by its path, or as OWNER/MODEL/FILE.gguf on the hub"
VOCABULARIES = [
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
]
"""A folder with a tokenizer has one of these."""
_OPTIONAL = [
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "merges.txt",
    *VOCABULARIES,
    MODULES,
]
TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
"""The settings of sentence-transformers' first step. Older models have the later names."""


class Checkpoint(NamedTuple):
    folder: Path
    """Or a GGUF file, which holds all that a folder would."""
    base: Path | None
    """The base model, if the checkpoint is a LoRA adapter."""

    @property
    def model_folder(self) -> Path:
        """Where the model's configuration and weights are."""
        return self.base or self.folder

    def stamps(self) -> list[object]:
        if self.folder.is_file():
            return [stamp(self.folder)]
        patterns, weights = ("*", "additional_chat_templates/*"), self.model_folder
        files = {file for folder in self if folder for x in patterns for file in folder.glob(x)}
        files.update(weights / name for name in weight_files(weights))
        files.update(weights / name for name in _files_of_modules(weights))
        return [stamp(file) for file in sorted(files) if file.is_file() and file.suffix != ".flam"]


def find(name_or_folder: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    folder = _fetch(name_or_folder, revision)
    if not (folder / _ADAPTER).is_file():
        return Checkpoint(folder, None)
    try:
        adapter = json.loads((folder / _ADAPTER).read_bytes())
        base = Path(adapter["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{folder / _ADAPTER} names no base model: {error}") from None
    if (folder / _CONFIG).exists() and not base.is_dir():
        return Checkpoint(folder, None)
    return Checkpoint(folder, _fetch(base, None if base.is_dir() else adapter.get("revision")))


def weight_files(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists():
        return [_WEIGHTS]
    if not (folder / _INDEX).exists():
        raise FormatError(
            f"{folder} has no {_WEIGHTS}; weights of other formats are not read, {_BUT_GGUF}"
        )
    try:
        names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        _require_inside(folder / _INDEX, names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{folder / _INDEX} is no index of weights: {error}") from None
    return names


def modules_in(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each of sentence-transformers' steps, if there are any."""
    if not (folder / MODULES).exists():
        return []
    try:
        steps = [(x["type"], x["path"]) for x in json.loads((folder / MODULES).read_bytes())]
        _require_inside(folder / MODULES, [path for _, path in steps])
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
            for kind, path in steps
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{folder / MODULES} is no list of modules: {error}") from None


def _files_of_modules(folder: Path) -> list[str]:
    """Those that it may have."""
    steps = modules_in(folder)
    own = [f"{path}/{name}" for _, path in steps if path for name in (_CONFIG, _WEIGHTS)]
    return [*own, *TRANSFORMER_CONFIGS, "config_sentence_transformers.json"] if steps else []


def _require_inside(index: Path, names: list[str]) -> None:
    if strays := [x for x in map(PurePosixPath, names) if x.is_absolute() or ".." in x.parts]:
        raise FormatError(f"{index} names a file outside its folder: {strays[0]}")


def is_gguf(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def _fetch(name_or_folder: str | os.PathLike[str], revision: str | None) -> Path:
    if Path(name_or_folder).is_file() and not is_gguf(Path(name_or_folder)):
        raise FormatError(
            f"{name_or_folder} is a file, but not GGUF; flambeau.llm.load reads a saved model"
        )
    if Path(name_or_folder).exists():
        if revision is not None:
            kind = "folder" if Path(name_or_folder).is_dir() else "file"
            raise InputError(f"{name_or_folder} is a {kind}, and has no revisions")
        return Path(name_or_folder).resolve()
    with needing("llm"):
        import huggingface_hub  # noqa: F401
    try:
        return _download(os.fspath(name_or_folder), revision)
    except Error:
        raise
    except Exception as error:  # The hub's errors have no common base.
        cause = " ".join(str(error).split())
        raise FormatError(
            f"'{name_or_folder}' is no folder, and cannot be downloaded: {cause}"
        ) from error


def _download(name: str, revision: str | None) -> Path:
    """Downloads files by name, as transformers does, to skip other copies of the weights."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    if name.endswith(".gguf"):
        if name.count("/") < 2 or name.startswith(("/", ".")):
            raise FormatError(f"there is no file {name}; one on the hub is named OWNER/MODEL/FILE")
        owner, model, file = name.split("/", 2)
        return Path(hf_hub_download(f"{owner}/{model}", file, revision=revision))
    try:
        folder = Path(hf_hub_download(name, _CONFIG, revision=revision)).parent
    except EntryNotFoundError:
        try:
            folder = Path(hf_hub_download(name, _ADAPTER, revision=revision)).parent
        except EntryNotFoundError as error:
            if not _shows_absence(error):
                raise
            raise FormatError(
                f"'{name}' cannot be downloaded: it needs a {_CONFIG}, {_BUT_GGUF}"
            ) from error
    commit = folder.name  # A snapshot's folder is named after its commit.

    def fetch_any(files: list[str]) -> None:
        for file in files:
            if try_to_load_from_cache(name, file, revision=commit) is None:  # Never asked for.
                try:
                    hf_hub_download(name, file, revision=commit)
                except EntryNotFoundError as error:
                    if not _shows_absence(error):
                        raise

    fetch_any([*_OPTIONAL, _CONFIG, _ADAPTER, _WEIGHTS, _INDEX])
    fetch_any(_files_of_modules(folder))
    needed = [ADAPTER_WEIGHTS] if (folder / _ADAPTER).exists() else []
    for file in needed + (weight_files(folder) if (folder / _CONFIG).exists() else []):
        hf_hub_download(name, file, revision=commit)
    return folder


def _shows_absence(error: Exception) -> bool:
    """Only a 404 proves that a file is absent. An outage must not leave a file out."""
    from huggingface_hub import constants

    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return constants.HF_HUB_OFFLINE or any(getattr(x, "status_code", 0) == 404 for x in responses)
