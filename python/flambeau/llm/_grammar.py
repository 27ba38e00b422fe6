"""Constrains a reply to a JSON schema or to calls of its tools, through llguidance."""

from __future__ import annotations

import functools
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flambeau._errors import InputError
from flambeau.llm import _schema_process
from flambeau.llm._extras import needing
from flambeau.llm._parsing.lark import Lark
from flambeau.llm._parsing.schemas import Schema
from flambeau.llm._parsing.tools import Tools
from flambeau.llm._schema_process import MOST_SECONDS

if TYPE_CHECKING:
    from flambeau.llm._parsing.format import ReplyFormat
    from flambeau.llm._reply import Reply
    from flambeau.llm._text import Text

with needing("serve"):
    import llguidance

Mask = Callable[[int | None], bytes]
"""Takes a reply's last token, and returns a bit mask of the tokens that may follow."""

_MOST_SCHEMA_BYTES, _MOST_CACHED = 512 << 10, 32
_CANNOT_FOLLOW = "the JSON schema cannot be followed"


def task_for(schema: Schema | None, tools: Tools | None, form: ReplyFormat | None) -> str:
    """What `Grammars.of` takes. With no format, the whole reply is a value of the schema."""
    schemas = {"": schema, **(tools.schemas if tools else {})}
    try:
        size = len(json.dumps(schemas, separators=(",", ":"), allow_nan=False))
        if size > _MOST_SCHEMA_BYTES:
            raise InputError(f"a JSON schema may have {_MOST_SCHEMA_BYTES} bytes, not {size}")
        task = {"rules": ["start: json0"], "parts": [("", schema, False)], "is_exact": True}
        if tools and form:
            task = Lark(form).written(tools, schema)
        return json.dumps({"schemas": schemas, **task})
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"expected a JSON schema: {error}") from None


class Grammars:
    """Makes grammars over one model's tokens."""

    def __init__(self, text: Text, vocabulary: int, stop_tokens: list[int]) -> None:
        if not stop_tokens:
            raise InputError("the model has no stop token to end a JSON value with")
        size = max(vocabulary, text.tokenizer.get_vocab_size())
        # As for the parser of replies, a control token is then never the same as its text.
        described = json.loads(text.tokenizer.to_str())
        for token in described["added_tokens"]:
            token["special"] |= token["id"] in text.control_ids
        try:
            self._tokenizer = llguidance.LLTokenizer(json.dumps(described), size, stop_tokens)
        except ValueError as error:
            raise InputError(f"llguidance cannot use the model's tokenizer: {error}") from None
        self._stop_tokens = stop_tokens
        self._cache: OrderedDict[str, Grammar | str] = OrderedDict()  # A string is an error.
        self._lock = threading.Lock()

    def cached(self, task: str) -> Grammar | None:
        with self._lock:
            if task not in self._cache:
                return None
            self._cache.move_to_end(task)
            made = self._cache[task]
        if isinstance(made, str):
            raise _refusal(_CANNOT_FOLLOW, made)
        return made

    def of(self, task: str, seconds: float = MOST_SECONDS) -> Grammar:
        """Compiles without blocking other threads. Raises TimeoutError if more time might help."""
        while (grammar := self.cached(task)) is None:
            made = self._compile(task, seconds)
            with self._lock:
                self._cache[task] = made
                if len(self._cache) > _MOST_CACHED:
                    self._cache.popitem(last=False)
        return grammar

    def _compile(self, task: str, seconds: float) -> Grammar | str:
        made = _in_another_process(task, seconds)
        if "error" in made:
            return str(made["error"])
        matcher = llguidance.LLMatcher(self._tokenizer, made["grammar"], log_level=0)
        check = None if made["is_exact"] else functools.partial(_check_reply, task)
        return matcher.get_error() or Grammar(matcher, self._stop_tokens, check)


class Grammar:
    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        stop_tokens: list[int],
        check: Callable[[Reply, float], None] | None,
    ) -> None:
        self._matcher = matcher
        self.stop_tokens = stop_tokens  # One of them follows the value.
        self.check = check  # Validates a whole reply, if the grammar is looser than the schema.

    def new_mask(self, written: list[int]) -> Mask:
        """`written` has the reply's first tokens, if the prompt ends with them."""
        matcher, stop_tokens = self._matcher.deep_copy(), self.stop_tokens
        matcher.consume_tokens(written)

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


def _check_reply(task: str, reply: Reply, seconds: float) -> None:
    schemas = json.loads(task)["schemas"]
    texts = [(x.name, json.dumps(x.arguments)) for x in reply.tool_calls] or [("", reply.text)]
    pairs = [(schemas[name], text) for name, text in texts if schemas.get(name) is not None]
    verdict = _in_another_process(json.dumps({"pairs": pairs}), seconds) if pairs else {}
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
