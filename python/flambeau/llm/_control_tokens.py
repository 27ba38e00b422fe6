"""Keeps the control tokens that a user types, such as `<|im_end|>`, from becoming those tokens.

Before a chat is rendered, `mark` puts a secret mark inside each control token in the users' texts.
Afterwards, `split` tells those from the tokens that the template wrote itself.
"""

from __future__ import annotations

import bisect
import itertools
import re
import secrets
from collections.abc import Iterable

# Digits come through a template's `tojson` and `upper` unchanged.
_MARK = str(10**30 + secrets.randbelow(10**30))


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._starts = tuple(
            {x[:n] for x in longest_first if not x[0].isalnum() for n in range(1, len(x))}
        )

    def mark(self, text: str) -> str:
        marked = self._pattern.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)
        # A token may also begin at the end of one text, and go on in the next.
        trimmed = marked.rstrip()
        if trimmed.endswith(self._starts):
            return trimmed + _MARK + marked[len(trimmed) :]
        return marked

    def split(self, rendered: str) -> list[str]:
        """The text without marks, in pieces. Each second piece is a token that a user typed."""
        between_marks = rendered.split(_MARK)
        marks = list(itertools.accumulate(map(len, between_marks[:-1])))
        text, pieces, done = "".join(between_marks), [], 0
        for found in self._pattern.finditer(text) if marks else ():
            following = bisect.bisect_right(marks, found.start())
            if following < len(marks) and marks[following] < found.end() + (len(found[0]) == 1):
                pieces += [text[done : found.start()], found[0]]
                done = found.end()
        return [*pieces, text[done:]]

    def count(self, text: str) -> int:
        return len(self._pattern.findall(text))
