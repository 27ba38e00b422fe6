"""A mark is the text that a template writes around a part of a reply, such as `</think>`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import regex

# In a mark, these stand for a call's id, for its index, and for its function's name.
ID, INDEX, NAME = "\x01", "\x02", "\x03"
_WILDCARDS = {ID: r"[\w-]+", INDEX: r"\d+", NAME: r"[\w.-]+"}
_ATOM = r"""</?[^<>\s"=\x01-\x03]*>?|\[/?[A-Z_]+\]|\w+|\s+|."""


class Marks:
    """Marks are compared and matched in atoms: control tokens, tags, words and runs of spaces."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self.control_tokens = control_tokens
        self._atom = regex.compile(rf"\L<tokens>|{_ATOM}", tokens=[*control_tokens, "\0"])

    def atoms(self, mark: str) -> list[str]:
        return list(self._atom.findall(mark))

    def words(self, mark: str) -> list[str]:
        """The atoms that are not white space."""
        return [atom for atom in self.atoms(mark) if not atom.isspace()]

    def common_start(self, *marks: str) -> str:
        return "".join(_shared([self.atoms(x) for x in marks]))

    def common_end(self, *marks: str) -> str:
        return "".join(_shared([self.atoms(x)[::-1] for x in marks])[::-1])

    def pattern(self, mark: str) -> str:
        """Matches the mark with any white space inside it, and with none at its ends."""
        return r"\s*".join(_WILDCARDS.get(x) or regex.escape(x) for x in self.words(mark))


def _shared(lists: list[list[str]]) -> list[str]:
    return [
        x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, zip(*lists, strict=False))
    ]
