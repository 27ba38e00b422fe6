"""Keeps the control tokens that a user types, such as `<|im_end|>`, from becoming those tokens.

Before a chat is rendered, `mark` puts a secret mark inside each control token in the users' texts.
Afterwards, `split` uses the marks to tell typed tokens from those that the template wrote.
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
        texts = sorted(set(tokens))
        self._pattern = re.compile(_longest_of(texts) or "(?!)")
        self._starts = {x[:n] for x in texts if not x[0].isalnum() for n in range(1, len(x))}
        self.longest = max(map(len, texts), default=0)

    def mark(self, text: str) -> str:
        marked = self._pattern.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)
        # A token may also begin at the end of one text, and go on in the next.
        trimmed = marked.rstrip()
        end = trimmed[-self.longest :] if self._starts else ""
        if any(end[n:] in self._starts for n in range(len(end))):
            return trimmed + _MARK + marked[len(trimmed) :]
        return marked

    def split(self, rendered: str) -> list[str]:
        """The unmarked text, in pieces. The pieces at odd indices are tokens that a user typed."""
        between_marks = rendered.split(_MARK)
        marks = list(itertools.accumulate(map(len, between_marks[:-1])))
        text, pieces, done = "".join(between_marks), [], 0
        for found in self._pattern.finditer(text) if marks else ():
            following = bisect.bisect_right(marks, found.start())
            if following < len(marks) and marks[following] < found.end() + (len(found[0]) == 1):
                pieces += [text[done : found.start()], found[0]]
                done = found.end()
        return [*pieces, text[done:]]

    def ends_in(self, text: str) -> list[int]:
        """Where each control token in the text ends."""
        return [found.end() for found in self._pattern.finditer(text)]

    def count(self, text: str) -> int:
        return len(self._pattern.findall(text))


def _longest_of(texts: list[str]) -> str:
    """A pattern for these sorted texts. It is a trie, so a search is no slower for many texts."""
    branches = [
        re.escape(first) + _longest_of([x[1:] for x in group])
        for first, group in itertools.groupby(filter(None, texts), lambda x: x[0])
    ]
    if "" in texts and branches:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
