"""Holds a reply to a JSON schema, through llguidance."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from flambeau._errors import InputError, UnsupportedError
from flambeau.llm import _schema_process

try:
    import llguidance
except ImportError:
    raise UnsupportedError("a JSON schema needs: pip install llguidance jsonschema") from None

Mask = Callable[[int | None], bytes]
"""From a reply's last token to a bit for each token that may follow."""

_MOST_SCHEMA_BYTES = 512 << 10
_CANNOT_FOLLOW = "the JSON schema cannot be followed"


def schema_text(schema: Any) -> str:
    try:
        text = json.dumps(schema, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"expected a JSON schema: {error}") from None
    if len(text) > _MOST_SCHEMA_BYTES:
        raise InputError(f"a JSON schema may have {_MOST_SCHEMA_BYTES} bytes, not {len(text)}")
    return text


class Grammars:
    """Makes grammars over one model's tokens."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: list[int]) -> None:
        if not stop_tokens:
            raise InputError("the model has no stop token to end a JSON value with")
        size = max(vocabulary, tokenizer.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_str(), size, stop_tokens)
        except ValueError as error:
            raise InputError(f"llguidance cannot use the model's tokenizer: {error}") from None
        self._stop_tokens = stop_tokens

    def of(self, schema: str) -> Grammar:
        """This may take seconds, and lets other threads run meanwhile."""
        made = _translated(schema)
        _require_no_error(made.get("error"), _CANNOT_FOLLOW)
        matcher = llguidance.LLMatcher(self._tokenizer, made["grammar"], log_level=0)
        _require_no_error(matcher.get_error(), _CANNOT_FOLLOW)
        check = None if made["is_exact"] else functools.partial(_check_reply, schema)
        return Grammar(matcher, self._stop_tokens, check)


class Grammar:
    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        stop_tokens: list[int],
        check: Callable[[str], None] | None,
    ) -> None:
        self._matcher = matcher
        self.stop_tokens = stop_tokens  # One of them follows the value.
        self.check = check  # For a whole reply, where the grammar allows more than the schema.

    def new_mask(self) -> Mask:
        matcher, stop_tokens = self._matcher.deep_copy(), self.stop_tokens

        def mask(last: int | None) -> bytes:
            if last is not None:
                matcher.consume_token(last)
            bits = bytearray(matcher.compute_bitmask())
            _require_no_error(matcher.get_error(), _CANNOT_FOLLOW)
            # A stop token that is ordinary text would suit the inside of a string.
            for token in () if matcher.is_accepting() else stop_tokens:
                bits[token // 8] &= ~(1 << token % 8)
            return bytes(bits)

        return mask


@functools.lru_cache(64)
def _translated(schema: str) -> dict[str, Any]:
    return _in_another_process(f'{{"schema":{schema}}}')


def _check_reply(schema: str, reply: str) -> None:
    verdict = _in_another_process(f'{{"schema":{schema},"reply":{json.dumps(reply)}}}')
    _require_no_error(verdict.get("error"), "the model's reply does not keep to the JSON schema")


def _in_another_process(task: str) -> dict[str, Any]:
    command = [sys.executable, _schema_process.__file__]
    done = subprocess.run(command, input=task, capture_output=True, text=True)
    if done.returncode == 0 and done.stdout:
        return dict(json.loads(done.stdout))
    seconds, megabytes = _schema_process.MOST_SECONDS, _schema_process.MOST_BYTES >> 20
    return {"error": f"it is nested too deeply, or takes over {seconds} seconds or {megabytes} MiB"}


def _require_no_error(error: str | None, failure: str) -> None:
    if error:
        raise InputError(f"{failure}: {' '.join(error.partition('<state>')[0].split()):.300}")
