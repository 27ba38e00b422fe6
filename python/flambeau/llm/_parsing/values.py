"""Reads values as models write them: in JSON, in Python, or with bare keys and quotes of their own.

Each function raises ValueError for anything else.
"""

from __future__ import annotations

import ast
import contextlib
import json
import math
import warnings
from typing import Any

import regex

from flambeau.llm._parsing.schemas import Schema, branches_of, properties_of, top_of, type_of

_DEEPEST = 100
_SPACE = regex.compile(r"\s*")
_NUMBER = regex.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_BARE_KEY = regex.compile(r"[^:,{}\[\]<\n]+?(?=\s*:)")
_STRING = regex.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", regex.DOTALL)
_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}


class Cursor:
    """A place in a text, which moves on as the text is read."""

    def __init__(self, text: str, quotes: tuple[str, str] | None = None) -> None:
        """`quotes` may open and close a string that has no escapes."""
        self.text, self.at, self._quotes = text, 0, quotes

    @property
    def rest(self) -> str:
        return self.text[self.at :]

    def take(self, pattern: Any) -> Any:
        """Moves past any spaces and the pattern, and returns the match, if there is one."""
        start = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        if found := regex.compile(pattern).match(self.text, start):
            self.at = found.end()
        return found

    def need(self, pattern: Any) -> Any:
        if found := self.take(pattern):
            return found
        raise ValueError(f"expected {pattern} at {self.at}")

    def value(self, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise ValueError("it is nested too deeply")
        if self.take(r"\["):
            return list(self._items(r"\]", lambda: self.value(depth + 1)))
        if self.take(r"\{"):
            return dict(self._items(r"\}", lambda: (self._key(), self.value(depth + 1))))
        if (text := self._string()) is not None:
            return text
        if found := self.take(_NUMBER):
            number = float(found[0]) if found[1] or found[2] else int(found[0])
            if isinstance(number, float) and math.isinf(number):
                raise ValueError("JSON has no infinity")
            return number
        return _CONSTANTS[self.need("|".join(_CONSTANTS))[0]]

    def python_calls(self) -> list[dict[str, Any]]:
        """As in `[f(a=1), g()]`."""

        def call() -> dict[str, Any]:
            name = self.need(r"([\w.-]+)\(")[1]
            pairs = self._items(r"\)", lambda: (self.need(r"(\w+)\s*=")[1], self.value()))
            return {"name": name, "arguments": dict(pairs)}

        self.need(r"\[")
        return self._items(r"\]", call)

    def _items(self, end: str, read: Any) -> list[Any]:
        items = []
        while not self.take(end):
            items.append(read())
            self.need(f",|(?={end})")
        return items

    def _key(self) -> str:
        key = self._string()
        key = self.need(_BARE_KEY)[0] if key is None else key
        self.need(":")
        return str(key)

    def _string(self) -> str | None:
        if self._quotes and self.take(regex.escape(self._quotes[0])):
            start, end = self.at, self.text.index(self._quotes[1], self.at)
            self.at = end + len(self._quotes[1])
            return self.text[start:end]
        if not (found := self.take(_STRING)):
            return None
        with contextlib.suppress(ValueError):
            return str(json.loads(found[0], strict=False))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python keeps an unknown escape, with a warning.
                escaped = found[0].replace("\n", "\\n").encode(errors="backslashreplace")
                return str(ast.literal_eval(escaped.decode()))
        except SyntaxError as error:
            raise ValueError(error) from None


def whole_value(text: str, quotes: tuple[str, str] | None = None) -> Any:
    cursor = Cursor(text, quotes)
    value = cursor.value()
    cursor.need(r"\Z")
    return value


def as_declared(text: str, key: str, schema: Schema) -> Any:
    """An argument that was written without quotes, in the type that its tool gives it."""
    types = {x.get("type") for x in branches_of(properties_of(top_of(schema)).get(key), schema)}
    try:
        value = whole_value(text)
    except ValueError:
        return text
    own = {type_of(value), "number" if type(value) is int else None, None} - {"string"}
    return text if isinstance(value, str) or ("string" in types and not own & types) else value
