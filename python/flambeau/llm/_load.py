"""Makes an LLM from a model's name, its folder or its file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flambeau import _api, _runtime
from flambeau._build import Settings
from flambeau._disk_cache import cached_model
from flambeau._errors import FormatError, InputError, UnsupportedError
from flambeau._progress import progress
from flambeau.llm import _hub
from flambeau.llm._engine import check_cache_bytes, is_ids, is_prompt
from flambeau.llm._extras import needing
from flambeau.llm._llm import LLM

QUANTISATIONS = tuple(_runtime.QUANTISATIONS)
_FLOATS = "float32", "bfloat16", "float16"
CACHE_DTYPES = (*_FLOATS, "int8")


def compile(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    target: str = "host",
    precision: str = "highest",
    keep: str | Sequence[str] | None = None,
    calibration: Iterable[Any] | bool | None = None,
    threads: int | None = None,
    cache_dtype: str | None = None,
    cache_bytes: int | None = None,
) -> LLM:
    """Compiles a model from the Hugging Face hub, a folder or a GGUF file, unless the disk cache
    has it. The model may generate, transcribe, embed, rerank or classify.

    `quantize`, `precision` and `keep` are as for `flambeau.compile`. "int4" and "w4a8" are
    calibrated on text that the model writes, or on the prompts in `calibration`; False turns that
    off. Other weights stay as they are stored, unless `dtype` names another type for floats. The KV
    cache is bfloat16 with weights of 8 bits or fewer from `quantize`, and otherwise float32, unless
    `cache_dtype` says which. It takes at most `cache_bytes`.
    """
    _require_one_of("quantize", quantize, QUANTISATIONS)
    _require_one_of("dtype", dtype, _FLOATS)
    _require_one_of("cache_dtype", cache_dtype, CACHE_DTYPES)
    check_cache_bytes(cache_bytes)
    page_dtype = cache_dtype or ("float32" if quantize in (None, "int16") else "bfloat16")
    texts = _calibration_texts(calibration, quantize)
    settings = Settings(target, precision, threads, quantize=quantize, keep=keep)
    targets = _runtime.resolve_targets(target)
    if not _runtime.suits_host(target):
        raise UnsupportedError(f"this processor cannot run {target}; add a target that it can")
    checkpoint = _hub.find(name_or_folder, revision)

    @progress("compiling")
    def write(path: Path) -> None:
        with needing("llm"):
            from flambeau.llm._convert import Conversion

        Conversion(checkpoint, dtype, page_dtype, settings, texts).write(path)

    rounding = quantize, str(precision), settings.patterns, dtype, page_dtype, texts
    key = "llm", checkpoint.stamps(), targets, rounding
    return LLM(cached_model(key, write, threads), cache_bytes)


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    cache_bytes: int | None = None,
    verify: bool = True,
    mmap: bool = False,
) -> LLM:
    """Loads what `LLM.save` wrote, with neither torch nor transformers.

    The file holds native code: load only what you trust. `verify` and `mmap` are as for
    `flambeau.load`.
    """
    model = _api.load(path, threads, verify=verify, mmap=mmap)
    if _runtime.Generation.of(model._native) is None and not model._native.asset("encoder.json"):
        raise FormatError(f"{path} holds no language model; flambeau.load reads it")
    return LLM(model, cache_bytes)


def _calibration_texts(given: Any, quantize: str | None) -> list[Any] | None:
    """An empty list stands for the model's own text, and None for no calibration."""
    is_calibrated = quantize in _runtime.FOUR_BITS
    if given is False or (given is None and not is_calibrated):
        return None
    if not is_calibrated:
        raise InputError("calibration is for quantize='int4' or 'w4a8'")
    if given is None or given is True:
        return []
    is_many = isinstance(given, Iterable) and not isinstance(given, bytes | Mapping)
    texts = list(given) if is_many and not is_prompt(given) else [given]
    if not texts or not all(map(is_prompt, texts)):
        raise InputError(
            f"expected calibration to be texts, chats or lists of ids, got {texts!r:.80}"
        )
    return [list(map(int, each)) if is_ids(each) else each for each in texts]


def _require_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in (None, *choices):
        raise InputError(
            f"expected {name} to be None or one of {', '.join(choices)}; got {value!r}"
        )
