"""Constrains a reply to a JSON schema, through llguidance."""

from __future__ import annotations

import functools
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from flambeau._errors import InputError, UnsupportedError
from flambeau.llm import _schema_process
from flambeau.llm._schema_process import MOST_SECONDS

try:
    import llguidance
except ImportError:
    raise UnsupportedError("a JSON schema needs: pip install llguidance jsonschema") from None

Mask = Callable[[int | None], bytes]
"""Takes a reply's last token, and returns a bit mask of the tokens that may follow."""

_MOST_SCHEMA_BYTES, _MOST_CACHED = 512 << 10, 32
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
        self._cache: OrderedDict[str, Grammar | str] = OrderedDict()  # A string is an error.
        self._lock = threading.Lock()

    def cached(self, schema: str) -> Grammar | None:
        with self._lock:
            if schema not in self._cache:
                return None
            self._cache.move_to_end(schema)
            made = self._cache[schema]
        if isinstance(made, str):
            raise _refusal(_CANNOT_FOLLOW, made)
        return made

    def of(self, schema: str, seconds: float = MOST_SECONDS) -> Grammar:
        """Compiles without blocking other threads. Raises TimeoutError if more time might help."""
        while (grammar := self.cached(schema)) is None:
            made = self._compile(schema, seconds)
            with self._lock:
                self._cache[schema] = made
                if len(self._cache) > _MOST_CACHED:
                    self._cache.popitem(last=False)
        return grammar

    def _compile(self, schema: str, seconds: float) -> Grammar | str:
        made = _in_another_process(f'{{"schema":{schema}}}', seconds)
        if "error" in made:
            return str(made["error"])
        matcher = llguidance.LLMatcher(self._tokenizer, made["grammar"], log_level=0)
        check = None if made["is_exact"] else functools.partial(_check_reply, schema)
        return matcher.get_error() or Grammar(matcher, self._stop_tokens, check)


class Grammar:
    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        stop_tokens: list[int],
        check: Callable[[str, float], None] | None,
    ) -> None:
        self._matcher = matcher
        self.stop_tokens = stop_tokens  # One of them follows the value.
        self.check = check  # Validates a whole reply, if the grammar is looser than the schema.

    def new_mask(self) -> Mask:
        matcher, stop_tokens = self._matcher.deep_copy(), self.stop_tokens

        def mask(last: int | None) -> bytes:
            if last is not None:
                matcher.consume_token(last)
            bits = bytearray(matcher.compute_bitmask())
            if error := matcher.get_error():
                raise _refusal(_CANNOT_FOLLOW, error)
            # A stop token that is ordinary text would otherwise be allowed inside a string.
            for token in () if matcher.is_accepting() else stop_tokens:
                bits[token // 8] &= ~(1 << token % 8)
            return bytes(bits)

        return mask


def _check_reply(schema: str, reply: str, seconds: float) -> None:
    verdict = _in_another_process(f'{{"schema":{schema},"reply":{json.dumps(reply)}}}', seconds)
    if "error" in verdict:
        raise _refusal("the model's reply does not keep to the JSON schema", verdict["error"])


def _in_another_process(task: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, _schema_process.__file__, str(seconds)]
    done = subprocess.run(command, input=task, capture_output=True, text=True)
    if done.returncode == 0 and done.stdout:
        return dict(json.loads(done.stdout))
    if done.returncode == -signal.SIGPROF and seconds < MOST_SECONDS:
        raise TimeoutError
    megabytes = _schema_process.MOST_BYTES >> 20
    return {"error": f"it is nested too deeply, or takes over {seconds} seconds or {megabytes} MiB"}


def _refusal(failure: str, cause: str) -> InputError:
    return InputError(f"{failure}: {' '.join(cause.partition('<state>')[0].split()):.300}")
