"""Between text and tokens."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

import tokenizers
from tokenizers import Tokenizer

from flambeau._errors import InputError, UnsupportedError
from flambeau.llm import _template

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BREAK = "\U000f0001"  # A character for private use, which keeps a special token from being found.


class Text:
    def __init__(self, tokenizer_json: bytes, settings_json: bytes) -> None:
        if not tokenizers.__version__.startswith("0."):
            raise UnsupportedError("tokenizers 1 has another interface; install 'tokenizers<1'")
        self.tokenizer = Tokenizer.from_buffer(tokenizer_json)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        settings = json.loads(settings_json)
        self.templates: dict[str, str] = settings["templates"]
        self.variables: dict[str, Any] = settings["variables"]
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {token: each.content for token, each in added.items() if each.special}
        longest_first = sorted(self._special.values(), key=lambda x: -len(x))
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Some decoders drop a text's first space, so a continuation is decoded after these.
        self._lead = (
            self._ids_of("a", self.tokenizer) if self.tokenizer.token_to_id("a") is not None else []
        )

    def encode(self, text: str) -> list[int]:
        return self._ids_of(text, self.tokenizer, add_special_tokens=True)

    def encode_chat(self, messages: Any, variables: dict[str, Any]) -> list[int]:
        variables = {**self.variables, **variables}
        sanitises = variables.pop("sanitize_control_tokens", False)
        escape = self._break_special_tokens if sanitises else str
        text = _template.render(self.templates, messages, variables, escape)
        if not sanitises or _BREAK not in text:
            return self._ids_of(text, self.tokenizer)  # A template writes its own special tokens.
        ids = []
        for position, part in enumerate(self._special_pattern.split(text)):
            tokenizer = self.tokenizer if position % 2 else self._literal_tokenizer
            ids += self._ids_of(part.replace(_BREAK, ""), tokenizer)
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def spell(self, token: int) -> str:
        """One token, as it reads in the middle of a text."""
        whole = self.tokenizer.decode([*self._lead, token], skip_special_tokens=False)
        return str(whole[len(self.decode(self._lead)) :])

    def stream(self, continues: bool) -> TextStream:
        return TextStream(self, self._lead if continues else [])

    def may_join_next(self, token: int) -> bool:
        """With byte fallback a run of bytes is decoded as one, and one bad byte spoils them all."""
        name = self.tokenizer.id_to_token(token)
        return name is None or token in self._special or bool(_BYTE_TOKEN.fullmatch(name))

    def _break_special_tokens(self, text: str) -> str:
        return self._special_pattern.sub(lambda found: _BREAK.join(found[0]), text)

    @functools.cached_property
    def _literal_tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer

    @staticmethod
    def _ids_of(text: str, tokenizer: Any, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


class TextStream:
    """Gives text only once no later token can change it, so the pieces make the whole decoding."""

    def __init__(self, text: Text, lead: list[int]) -> None:
        self._text, self._before = text, lead
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        if self._text.may_join_next(token) or (piece := self.rest()).endswith("\ufffd"):
            return ""
        self._before, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """What is held, as it reads if nothing follows."""
        return self._text.decode(self._before + self._held)[len(self._text.decode(self._before)) :]
