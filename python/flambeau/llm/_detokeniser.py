"""From tokens to their text, whole or as a stream."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
# The spaces that transformers' `clean_up_tokenization_spaces` removes, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_INSIDE_SPACED = "".join(text[:-1] for text in _SPACED)


class Detokeniser:
    def __init__(self, tokenizer: Any, cleans_up_spaces: bool) -> None:
        self._tokenizer, self.cleans_up_spaces = tokenizer, cleans_up_spaces
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token for token, each in added.items() if each.special}
        # Some decoders drop a text's first space, so a continuation is decoded after these tokens.
        self._lead: list[int] = []
        if tokenizer.token_to_id("a") is not None:
            self._lead = tokenizer.encode("a", add_special_tokens=False).ids

    def decode(self, ids: list[int], hidden: Collection[int] = ()) -> str:
        return self.cleaned(self.verbatim([token for token in ids if token not in hidden]))

    def verbatim(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def cleaned(self, text: str) -> str:
        for spaced in _SPACED if self.cleans_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def text_of(self, token: int) -> str:
        """One token, as it reads in the middle of a text."""
        return self.verbatim([*self._lead, token])[len(self.verbatim(self._lead)) :]

    def bytes_of(self, token: int) -> bytes:
        """As `text_of`, in UTF-8 bytes, even if the token is only part of a character."""
        text, name = self.text_of(token), self.name_of(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(letter in _bytes_by_letter() for letter in name):
            return bytes(map(_bytes_by_letter().__getitem__, name))
        return text.encode()

    def name_of(self, token: int) -> str | None:
        name: str | None = self._tokenizer.id_to_token(token)
        return name

    def stream(self, continues: bool, hidden: Collection[int] = ()) -> TextStream:
        """`continues` says whether the tokens go on from an earlier text."""
        return TextStream(self, self._lead if continues else [], hidden)


class TextStream:
    """Yields text only once no later token can change it, so the pieces join to the full text."""

    def __init__(self, detokeniser: Detokeniser, lead: list[int], hidden: Collection[int]) -> None:
        self._detokeniser, self._before, self._hidden = detokeniser, lead, hidden
        self.held: list[int] = []
        self._unclean = ""  # Text whose spaces may still be cleaned up.

    def add(self, token: int) -> str:
        detokeniser = self._detokeniser
        name = detokeniser.name_of(token)
        if name is None or token in self._hidden:
            return ""
        self.held.append(token)
        # With byte fallback a run of bytes is decoded as one, and one bad byte spoils them all.
        if _BYTE_TOKEN.fullmatch(name):
            return ""
        if detokeniser.verbatim(self.held[-_LONGEST_CHARACTER:]).endswith("\ufffd"):
            return ""
        text = self._unclean + self._held_text()
        self._before, self.held = self.held, []
        sure = text.rstrip(_INSIDE_SPACED) if detokeniser.cleans_up_spaces else text
        self._unclean = text[len(sure) :]
        return detokeniser.cleaned(sure)

    def rest(self) -> str:
        """The text that is held back, decoded as if no token follows."""
        return self._detokeniser.cleaned(self._unclean + self._held_text())

    def _held_text(self) -> str:
        verbatim = self._detokeniser.verbatim
        return verbatim(self._before + self.held)[len(verbatim(self._before)) :]


@functools.cache
def _bytes_by_letter() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the letters after 255."""
    letters = sorted(ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = sorted(set(range(256)).difference(printable))
    return dict(zip(letters, printable + others, strict=True))
