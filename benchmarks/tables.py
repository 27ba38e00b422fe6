"""What every benchmark prints with."""

import argparse
import logging
import re
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def parser_for(description: str, page: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path(f"docs/results/{page}.md"))
    return parser


def write_page(path: Path, threads: int, paragraphs: list[str]) -> None:
    """It starts with the kind of processor."""
    info = Path("/proc/cpuinfo").read_text()
    processor, flags = (re.findall(rf"{key}\s*: (.*)", info)[0] for key in ("model name", "flags"))
    vectors = "AVX-512" if "avx512f" in flags else "AVX2"
    vectors += ", VNNI and AMX" if "amx_tile" in flags else " and VNNI" * ("_vnni" in flags)
    heading = f"Written by `benchmarks/run` on {processor}, with {vectors}. Threads: {threads}."
    path.write_text("\n\n".join([heading, *paragraphs]) + "\n")
    print(path.read_text())


def file_bytes(model: Any) -> int:
    """The size of a compiled model, or of a language model, once it is saved."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.flam")
        return Path(folder, "model.flam").stat().st_size


def averages(ratios: Collection[float]) -> str:
    """One large ratio lifts a mean, so the median stands beside it."""
    mean = geometric_mean(ratios)
    return f"{mean:.2f}x as a geometric mean, with a median of {median(ratios):.2f}x"


def table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])
