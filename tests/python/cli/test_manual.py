"""The walk-through in docs/architecture.md shows what the compiler really prints."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"


def test_the_listings_are_true(cli):
    text = PAGE.read_text("utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(program, {})
    listings = re.findall(r"```console\n\$ flambeau (.*?)\n(.*?)```", text, re.DOTALL)
    assert len(listings) >= 4
    for command, shown in listings:
        # Three dots stand for anything, and spacing does not count.
        printed = " ".join(cli(command).split())
        for piece in (" ".join(piece.split()) for piece in shown.split("...")):
            assert piece in printed, command
            printed = printed.partition(piece)[2] if piece else printed
