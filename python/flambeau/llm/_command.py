"""What `flambeau chat`, `serve` and `compile` share. The native command calls `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from pathlib import Path

from flambeau._errors import Error, InputError
from flambeau.llm._hub import is_gguf
from flambeau.llm._llm import LLM
from flambeau.llm._load import CACHE_DTYPES, QUANTISATIONS, compile, load

_OF_COMPILING = "quantize", "precision", "keep", "calibration", "cache_dtype", "target", "revision"


def parser_for(
    command: str, description: str | None, models: str | None = None
) -> argparse.ArgumentParser:
    """`models` is argparse's `nargs`."""
    parser = argparse.ArgumentParser(
        f"flambeau {command}",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "model",
        nargs=models,
        help="a name on the Hugging Face hub, a folder, a GGUF file, or a .flam file",
    )
    parser.add_argument("--quantize", choices=QUANTISATIONS)
    parser.add_argument("--precision", help="highest, the default; high; or medium")
    parser.add_argument(
        "--keep", action="append", help="a module that is not quantised; it may be repeated"
    )
    calibration = parser.add_mutually_exclusive_group()
    calibration.add_argument(
        "--calibration",
        action="append",
        metavar="FILE",
        type=Path,
        help="a UTF-8 text to calibrate int4 or w4a8 on; it may be repeated",
    )
    calibration.add_argument(
        "--no-calibration",
        dest="calibration",
        action="store_false",
        default=None,
        help="compile sooner, and round less well",
    )
    parser.add_argument("--cache-dtype", choices=CACHE_DTYPES, help="the type of the KV cache")
    parser.add_argument("--target", help="targets, with commas, of which one must run here")
    parser.add_argument("--revision", help="a branch, a tag or a commit on the hub")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cache-gb", type=float, help="the most that the KV cache takes")
    parser.add_argument(
        "--mmap", action="store_true", help="map a .flam file, so that processes share its memory"
    )
    return parser


def open_model(model: str, given: argparse.Namespace) -> LLM:
    size = None if given.cache_gb is None else given.cache_gb * 1e9
    path = Path(model)
    chosen = {
        name: value for name in _OF_COMPILING if (value := getattr(given, name)) not in (None, "")
    }
    is_missing = path.suffix == ".flam" and not path.exists()
    if is_missing or (path.is_file() and not is_gguf(path)):
        if chosen:
            names = [("no-" if chosen[x] is False else "") + x.replace("_", "-") for x in chosen]
            flags = " or ".join(f"--{name}" for name in names)
            raise InputError(f"{path} is compiled already, and takes no {flags}")
        return load(path, given.threads, cache_bytes=size, mmap=given.mmap)
    if given.calibration:
        chosen["calibration"] = list(map(_text_of, given.calibration))
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return compile(model, threads=given.threads, cache_bytes=size, **chosen)


def _text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text: {error}") from None


def _compile() -> None:
    parser = parser_for("compile", None)
    parser.add_argument("-o", "--output", required=True)
    given = parser.parse_args()
    open_model(given.model, given).save(given.output)


def run(command: str) -> int:
    """Returns the exit status."""
    modules = {"chat": "flambeau.llm.__main__", "serve": "flambeau.llm.serve.__main__"}
    try:
        _compile() if command == "compile" else importlib.import_module(modules[command]).main()
    except (Error, OSError, ModuleNotFoundError) as error:
        print(f"flambeau: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
