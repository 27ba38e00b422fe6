"""Reads the tool calls that a model has written in the syntax of its chat template."""

from __future__ import annotations

from typing import Any

import regex

from flambeau.llm._parsing.marks import Marks
from flambeau.llm._parsing.schemas import properties_of, top_of
from flambeau.llm._parsing.syntax import Arguments, Calls
from flambeau.llm._parsing.tools import ToolCall, Tools, new_call
from flambeau.llm._parsing.values import Cursor, as_declared


def call_of(fields: Any, keys: tuple[str, str] = ("name", "arguments")) -> ToolCall:
    """From a JSON object. Models mix up the usual two keys for the arguments."""
    if not isinstance(fields, dict) or not isinstance(fields.get(keys[0]), str):
        raise ValueError("a call needs a name")
    arguments: Any = next(
        (fields[x] for x in (keys[1], "arguments", "parameters") if x in fields), {}
    )
    arguments = Cursor(arguments).value() if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return new_call(fields[keys[0]], arguments)


class CallReader:
    def __init__(self, syntax: Calls, marks: Marks) -> None:
        self._syntax, self._marks, pattern = syntax, marks, marks.pattern
        between, last = syntax.between, syntax.last
        if syntax.keys:  # The marks inside a call's braces are read as JSON.
            between = between and between[between.index("}") + 1 : between.rindex("{")]
            last = last[last.index("}") + 1 :]
        self._first, self._after_name = pattern(syntax.opening), pattern(syntax.after_name)
        self._between, self._last = "(?!)" if between is None else pattern(between), pattern(last)
        self.starts_a_reply = syntax.has_headers or syntax.is_bare
        """Whether calls come only at the start of a reply, or of a section."""
        if syntax.has_headers:
            opener, *_, closer = map(regex.escape, marks.words(syntax.after_name))
            self._first = rf"(?:{opener}\s*\w+\s*)?{self._first}"
            self._after_name = rf".{{0,80}}?{closer}"
        if (
            syntax.is_bare
        ):  # A token such as <|python_tag|> may come first, though no template says.
            self._first, self._between = r"(?:<\|\w+\|>\s*)?", r"[,;]?\s*(?=\{)"
        self.opening = self._first + (r"\{" if syntax.is_bare else "")
        """A pattern for the start of the calls."""

    def read(self, text: str, tools: Tools, is_whole: bool) -> tuple[list[ToolCall], str]:
        """Returns the calls that the text starts with, and the rest. A text that `is_whole` may
        lack its closing marks. Raises ValueError if there is no call."""
        quote = self._syntax.arguments.quote if self._syntax.arguments else ""
        cursor = Cursor(text, (quote, quote) if len(quote) > 1 else None)
        cursor.need(self._first)
        calls, end = [self._call(cursor, tools, is_whole)], cursor.at
        while cursor.take(self._between):
            try:
                calls.append(self._call(cursor, tools, is_whole))
                end = cursor.at
            except ValueError:  # What is left of a call that was cut short stays text.
                break
        cursor.at = end
        return calls, "" if not cursor.take(self._last) and self._ends(cursor) else cursor.rest

    def _ends(self, cursor: Cursor) -> bool:
        """Whether all that is left is the start of the closing marks."""
        return bool(regex.fullmatch(self._last, cursor.rest.strip(), partial=True))

    def _call(self, cursor: Cursor, tools: Tools, is_whole: bool) -> ToolCall:
        if self._syntax.keys:
            call = call_of(cursor.value(), self._syntax.keys)
        else:
            name = cursor.need(_one_of(tools.schemas, r"[\w.-]+"))[0]
            cursor.need(self._after_name)
            if layout := self._syntax.arguments:
                arguments = self._arguments(cursor, layout, tools.schemas.get(name, {}), is_whole)
            else:
                arguments = cursor.value()
            call = call_of({"name": name, "arguments": arguments})
        if self._syntax.is_bare and call.name not in tools.schemas:
            raise ValueError("it is an answer in JSON")
        return call

    def _arguments(
        self, cursor: Cursor, layout: Arguments, schema: dict[str, Any], is_whole: bool
    ) -> dict[str, Any]:
        pattern = self._marks.pattern
        # A string may begin or end with white space, so only the template's own is dropped.
        openers = [
            pattern(x) + _own_space(x, x.rstrip())
            for x in (layout.before_text, layout.before_other)
        ]
        keys = _one_of(properties_of(top_of(schema)), r"""[^<>(){}\n=:,"]+?""")
        start = rf"(?:{pattern(layout.separator)})?\s*{pattern(layout.before_key)}\s*"
        start += rf"({keys})\s*(?:{'|'.join(openers)})"
        closer = _own_space(layout.after_value, layout.after_value.lstrip())
        closer += pattern(layout.after_value)
        ending = rf"{self._between}|{self._last}"
        arguments = {}
        while found := cursor.take(start):
            if layout.quote:
                arguments[found[1]] = cursor.value()
                continue
            value = regex.compile(rf"(?s)(.*?){closer}(?=\s*(?:{start}|{ending}|\S*\s*\Z))")
            if not (text := value.match(cursor.text, cursor.at)):
                raise ValueError("a value has no end")
            arguments[found[1]], cursor.at = as_declared(text[1], found[1], schema), text.end()
        if not (cursor.take(f"(?={ending})") or (is_whole and self._ends(cursor))):
            raise ValueError("the call has no end")
        return arguments


def _one_of(known: Any, other: str) -> str:
    """Prefers the names that are known to be more than `other` would match."""
    odd = [x for x in known if not regex.fullmatch(other, x)]
    return "|".join([*map(regex.escape, sorted(odd, key=len, reverse=True)), other])


def _own_space(mark: str, stripped: str) -> str:
    return f"(?:{regex.escape(mark.replace(stripped, '', 1))})?"
