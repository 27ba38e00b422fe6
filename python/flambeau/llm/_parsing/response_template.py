"""Reads a tokenizer's `response_template`, in which transformers describes a model's replies."""

from __future__ import annotations

import functools
import operator
from typing import Any

import regex

from flambeau.llm._parsing.calls import call_of
from flambeau.llm._parsing.syntax import Calls, Sections
from flambeau.llm._parsing.tools import ToolCall, Tools
from flambeau.llm._parsing.values import Cursor, as_declared, whole_value
from flambeau.llm._template import REASONING_FIELDS


class _Unquoted(str):
    """An argument whose type only its tool's schema can tell."""


class ResponseTemplate:
    starts_a_reply = False

    def __init__(self, template: dict[str, Any]) -> None:
        fields = template["fields"]
        reasoning: Any = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        self._sections = [
            (x, side) for x in (reasoning, fields.get("content", {})) for side in ("open", "close")
        ]
        self._calls: dict[str, Any] = fields.get("tool_calls", {})
        self.opening = _pattern(self._calls, "open")
        """A pattern for the start of a call. It is empty if the template has no calls."""

    def section_patterns(self) -> Sections:
        return Sections(*(_pattern(*x) for x in self._sections))

    def section_marks(self) -> Sections:
        """Those that are plain text."""
        return Sections(*(_mark(*x) for x in self._sections))

    def call_syntax(self) -> Calls | None:
        """If a call is a JSON object of a name and arguments, between two plain marks."""
        first, last = _mark(self._calls, "open"), _mark(self._calls, "close")
        transform = self._calls.get("transform", "{content}")
        is_plain = (
            transform.get("function") if isinstance(transform, dict) else transform
        ) == "{content}"
        if not (first and is_plain) or self._calls.get("content") != "json":
            return None
        is_list, name = self._calls.get("transform_each", False), '{"name": "'
        between = "}, " + name if is_list else "}" + last + first + name
        first, last = first + "[" * is_list + name, "}" + "]" * is_list + last
        return Calls(first, '", "arguments": ', between, last, keys=("name", "arguments"))

    def read(self, text: str, tools: Tools, is_whole: bool) -> tuple[list[ToolCall], str]:
        """As CallReader.read."""
        opening = regex.match(rf"(?s)\s*(?:{self.opening})", text)
        if not opening:
            raise ValueError("there is no call")
        closing = regex.compile(_pattern(self._calls, "close") or "(?!)", regex.DOTALL)
        found = closing.search(text, opening.end())
        if not (found or is_whole):
            raise ValueError("the call has no end")
        body = text[opening.end() : found.start() if found else None]
        names = opening.groupdict() | (found.groupdict() if found else {})
        value = _parsed(body, self._calls.get("content"), self._calls.get("content_args", {}))
        items = value if isinstance(value, list) else [value]
        if (transform := self._calls.get("transform")) and self._calls.get("transform_each"):
            items = [_filled(transform, names | {"content": x} | _fields(x)) for x in items]
        elif transform:
            value = _filled(transform, names | {"content": value})
            items = value if isinstance(value, list) else [value]
        calls = [call_of(_fields(x).get("function", x)) for x in items]
        for call in calls:
            schema = tools.schemas.get(call.name, {})
            unquoted = {k: str(x) for k, x in call.arguments.items() if isinstance(x, _Unquoted)}
            call.arguments.update({k: as_declared(x, k, schema) for k, x in unquoted.items()})
        return calls, text[found.end() :] if found else ""


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _pattern(field: dict[str, Any], side: str) -> str:
    texts = [field[side]] if isinstance(field.get(side), str) else field.get(side, ())
    escaped = (regex.escape(x.strip() or x) for x in sorted(texts, key=len, reverse=True))
    pattern = field.get(f"{side}_pattern") or "|".join(escaped)
    # One that also matches the end of the text would do so after each token.
    return rf"(?:{pattern})(?<=\S)" if pattern and regex.fullmatch(pattern, "") else pattern


def _mark(field: dict[str, Any], side: str) -> str:
    if side in field:
        return str(field[side] if isinstance(field[side], str) else field[side][0])
    pattern = field.get(f"{side}_pattern", "").replace(r"\s*", "")
    is_plain = regex.fullmatch(r"(?:\\\W|[^\\.*+?^$|()\[\]{}])*", pattern)
    return str(regex.sub(r"\\(.)", r"\1", pattern)) if is_plain else ""


def _parsed(text: str, kind: str | None, options: dict[str, Any]) -> Any:
    def inner(value: str, parser: dict[str, Any] | None) -> Any:
        parser = parser or options.get("value_parser") or {"args": {"strip": False}}
        return _parsed(value, parser.get("name"), parser.get("args", {}))

    if kind == "xml-inline":
        choice = options.get("value_parser_by", {})
        tags = (x.groupdict() for x in regex.finditer(options["tag_pattern"], text, regex.DOTALL))
        return {
            x["key"]: inner(
                x.get("value") or "", choice and choice["parsers"].get(x[choice["group"]])
            )
            for x in tags
        }
    if kind == "kv-lines":
        lines = (
            x.partition(options.get("kv_sep", ":"))
            for x in text.split(options.get("line_sep", "\n"))
        )
        return {key.strip(): inner(value.strip(), None) for key, sign, value in lines if sign}
    if kind == "python-call-list":
        return Cursor(text).python_calls()
    if kind in (None, "text"):
        return _Unquoted(text.strip() if options.get("strip", True) else text)
    try:
        return whole_value(text, next(iter(options.get("string_delims", ())), None))
    except ValueError:
        if options.get("allow_non_json"):
            return _Unquoted(text.strip())
        raise


def _filled(transform: Any, names: dict[str, Any]) -> Any:
    if isinstance(transform, dict):
        return {key: _filled(x, names) for key, x in transform.items()}
    if isinstance(transform, list):
        return [_filled(x, names) for x in transform]
    if not (found := regex.fullmatch(r"\{([\w.]+)\}", str(transform))):
        return transform
    try:
        return functools.reduce(operator.getitem, found[1].split("."), names)
    except (KeyError, TypeError):
        raise ValueError(f"the call lacks {found[1]}") from None
