"""What every benchmark prints with."""

import logging
import re
import warnings
from pathlib import Path


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def heading(threads: int) -> str:
    info = Path("/proc/cpuinfo").read_text()
    processor, flags = (re.findall(rf"{key}\s*: (.*)", info)[0] for key in ("model name", "flags"))
    vectors = "AVX-512" if "avx512f" in flags else "AVX2"
    vectors += ", VNNI and AMX" if "amx_tile" in flags else " and VNNI" * ("_vnni" in flags)
    return f"Written by `benchmarks/run` on {processor}, with {vectors}. Threads: {threads}."


def table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])
