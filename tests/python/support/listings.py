"""The fenced listings of the manual's pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]


def listings_of(page):
    found = re.findall(r"^ *```(\w+)\n(.*?)^ *```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    return [(language, textwrap.dedent(text)) for language, text in found]
