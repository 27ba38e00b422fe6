"""Holds a reply to a JSON schema, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from flambeau._errors import InputError, UnsupportedError

try:
    import llguidance
except ImportError:
    raise UnsupportedError("a JSON schema needs llguidance: pip install llguidance") from None

Mask = Callable[[int | None], bytes]
"""From a reply's last token to a bit for each token that may follow."""


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: list[int]) -> None:
        if not stop_tokens:
            raise InputError("the model has no stop token to end a JSON value with")
        self.stop_tokens = stop_tokens  # One of them follows the value.
        size = max(vocabulary, tokenizer.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_str(), size, stop_tokens)
        except ValueError as error:
            raise InputError(f"llguidance cannot use the model's tokenizer: {error}") from None

    def masks(self, schema: Any, count: int) -> list[Mask]:
        """One for each of so many replies."""
        # Free white space would let a model write nothing else.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), style)
        except (TypeError, ValueError) as error:
            raise InputError(f"expected a JSON schema: {error}") from None
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        _require_no_error(matcher)
        return [_mask_of(matcher.deep_copy()) for _ in range(count)]


def _mask_of(matcher: llguidance.LLMatcher) -> Mask:
    def mask(last: int | None) -> bytes:
        if last is not None:
            matcher.consume_token(last)
        bits = matcher.compute_bitmask()
        _require_no_error(matcher)
        return bits

    return mask


def _require_no_error(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(
            f"the JSON schema cannot be followed: {matcher.get_error().splitlines()[0]}"
        )
