"""From a model's name or folder to an LLM, through the disk cache."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path

from flambeau import _api, _runtime
from flambeau._build import Settings
from flambeau._disk_cache import cached_folder, stamp
from flambeau._errors import FormatError, InputError
from flambeau._progress import progress
from flambeau.llm._decoder import DecoderSpec
from flambeau.llm._llm import LLM

QUANTISATIONS = ("int16", "int8", "int4", "w8a8")
_WANTED_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt"]


def compile(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    target: str = "host",
    threads: int | None = None,
    cache_dtype: str | None = None,
) -> LLM:
    """Compiles a decoder from the Hugging Face hub or a folder, unless the disk cache has it.

    `quantize` is as for `flambeau.compile`. Pages are float16 if the model is quantised, and
    otherwise float32, unless `cache_dtype` says which.
    """
    page_dtype = cache_dtype or ("float16" if quantize else "float32")
    if quantize not in (None, *QUANTISATIONS) or page_dtype not in ("float16", "float32"):
        raise InputError(
            f"expected quantize to be None or one of {', '.join(QUANTISATIONS)}, and cache_dtype "
            f"'float16' or 'float32'; got {quantize!r} and {cache_dtype!r}"
        )
    settings = Settings(target, threads=threads, quantize=quantize)
    targets = _runtime.resolve_targets(target)
    source = _fetch(name_or_folder)
    folders = [source, *_base_of_adapter(source)]
    files = [stamp(file) for each in folders for file in sorted(each.iterdir()) if file.is_file()]
    key = "llm", files, targets, quantize, page_dtype
    return _load(cached_folder(key, _writer(source, page_dtype, settings)), threads)


def _load(folder: Path, threads: int | None) -> LLM:
    """Needs neither torch nor transformers."""
    stored = json.loads(Path(folder, "llm.json").read_text("utf-8"))
    spec, stops, chat = DecoderSpec(**stored["spec"]), stored["stops"], stored["chat"]
    text = None
    if chat:
        from flambeau.llm._text import Text

        text = Text(Path(folder, "tokenizer.json").read_text("utf-8"), **chat)
    return LLM(_api.load(Path(folder, "model.flam"), threads), spec, stops, text)


def _fetch(name_or_folder: str | os.PathLike[str]) -> Path:
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder).resolve()
    from huggingface_hub import snapshot_download

    try:
        name = os.fspath(name_or_folder)
        return Path(snapshot_download(name, allow_patterns=_WANTED_FILES, ignore_patterns="*/*"))
    except Exception as error:  # The hub's errors have no common base.
        raise FormatError(
            f"'{name_or_folder}' is no folder, and cannot be downloaded: {error}"
        ) from error


def _base_of_adapter(source: Path) -> list[Path]:
    """The folder of the model that transformers loads under a LoRA adapter, if this is one."""
    settings = source / "adapter_config.json"
    if not settings.is_file():
        return []
    try:
        base = Path(json.loads(settings.read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{settings} names no base model: {error}") from None
    is_complete = (source / "config.json").exists()
    return [_fetch(base)] if base.is_dir() or not is_complete else []


def _writer(source: Path, page_dtype: str, settings: Settings) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        with progress("compiling"):
            from flambeau.llm import _bridge

            model, spec, stops = _bridge.convert(source, page_dtype, settings)
            model.save(folder / "model.flam")
            tokenizer, chat = _bridge.read_tokenizer(source) or ("", None)
        if tokenizer:
            (folder / "tokenizer.json").write_text(tokenizer, "utf-8")
        stored = {"spec": dataclasses.asdict(spec), "stops": stops, "chat": chat}
        (folder / "llm.json").write_text(json.dumps(stored), "utf-8")

    return write
