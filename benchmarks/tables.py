"""What every benchmark prints with."""

import logging
import re
import warnings
from pathlib import Path


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def heading(threads: int) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"Written by `benchmarks/run` on {processor}. Threads: {threads}."


def table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])
