"""Writes llguidance's grammar for a reply: free reasoning, and then tool calls or an answer.

The schemas are compiled in another process, so the grammar names them only as rules json0, json1...
"""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from flambeau._errors import InputError
from flambeau.llm._parsing.marks import ID, INDEX, NAME
from flambeau.llm._parsing.schemas import Schema, branches_of, properties_of, top_of
from flambeau.llm._parsing.syntax import Arguments, Calls
from flambeau.llm._parsing.tools import Tools
from flambeau.llm._schema_process import IRREGULAR

if TYPE_CHECKING:
    from flambeau.llm._parsing.format import ReplyFormat

_TEXT, _SPACE = "/(?s:.*)/", r"/[ \n]{1,4}/?"  # With free space, a model might write nothing else.
_NO_BRACE = r"/\s*[^\s{](?s:.*)/"
_MOST_CHARACTERS, _MOST_SECONDS = 4 << 20, 1
_WILDCARDS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,3}/"}
_REGULAR = re.compile(rf"(\^?)((?:(?!{IRREGULAR.pattern})[^$\n])*)(\$?)")
_ANY = [{"type": x} for x in ("string", "number", "boolean", "null", "array", "object")]


class Lark:
    def __init__(self, form: ReplyFormat) -> None:
        self._marks, self._sections, self._syntax = form.marks, form.sections, form.calls
        self._other_tokens = sorted(set(form.marks.control_tokens.values()) - form.tokens)
        self._rules: list[str] = []
        self._parts: list[tuple[str, Schema, bool]] = []  # The arguments of each `_json`.
        self._is_exact = True
        self._size, self._deadline = 0, time.thread_time() + _MOST_SECONDS
        self._quoted: dict[tuple[str, int], tuple[str, Any]] = {}  # By tool, and `id` of a schema.

    def written(self, tools: Tools, schema: Schema | None) -> dict[str, Any]:
        """As _schema_process.py takes it."""
        sections, calls, choices = self._sections, self._syntax, []
        before = self._mark(sections.before_answer)
        before = before if calls and calls.has_headers else _optional(before)
        after = _optional(self._mark(sections.after_answer))
        if calls and tools.schemas:
            choices.append(self._calls(tools, calls, lead=schema is None and not tools.is_forced))
        if schema is not None and not tools.is_forced:
            choices.append(f"{before} {self._json('', schema)} {after}")
        elif not tools.is_forced:
            choices.append(f"{before} {_NO_BRACE if calls and calls.is_bare else _TEXT} {after}")
        reasoning = ""
        if sections.before_reasoning:
            thought = self._until(_TEXT, sections.after_reasoning)
            reasoning = _optional(
                f"{self._mark(sections.before_reasoning.strip())} {thought} {_SPACE}"
            )
        self._rules.append(f"start: {reasoning} {_any(choices)}")
        if tools.schemas:  # The model may then cut the marks into tokens as it likes.
            self._rules.append('%llguidance {"no_forcing": true}')
        return {"rules": self._rules, "parts": self._parts, "is_exact": self._is_exact}

    def _count(self, text: str) -> None:
        """A small schema can make a huge grammar, since each reference is written out."""
        self._size += len(text)
        if self._size > _MOST_CHARACTERS or time.thread_time() > self._deadline:
            raise InputError("the tools' schemas make too large a grammar")

    def _rule(self, body: str, options: str = "") -> str:
        self._count(body)
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _json(self, tool: str, schema: Schema, is_piece: bool = False) -> str:
        self._count(json.dumps(schema))
        self._parts.append((tool, schema, is_piece))
        return f"json{len(self._parts) - 1}"

    def _mark(self, mark: str, name: str = "") -> str:
        tokens, pieces = self._marks.control_tokens, []
        for is_plain, run in itertools.groupby(
            self._marks.atoms(mark), lambda x: x not in tokens and x not in _WILDCARDS
        ):
            if is_plain:
                pieces.append(_literal("".join(run).replace(NAME, name)))
            else:
                pieces += [_WILDCARDS.get(x) or f"<[{tokens[x]}]>" for x in run]
        return " ".join(pieces)

    def _until(self, text: str, mark: str) -> str:
        """Text that matches a regular expression, and then the mark, where that first occurs."""
        word = self._marks.words(mark)[0]
        before, _, after = mark.partition(word)
        if word in self._marks.control_tokens:
            self._rules.append(f"TEXT{len(self._rules)}: ({text}) {_literal(before)}")
            return f"TEXT{len(self._rules) - 1} {self._mark(word + after)}"
        return f"{self._rule(f'({text}) {_literal(before + word)}', '[lazy]')} {self._mark(after)}"

    def _calls(self, tools: Tools, calls: Calls, lead: bool) -> str:
        """With `lead`, some text may come before the calls."""
        arguments = {name: self._arguments(calls, name, x) for name, x in tools.schemas.items()}

        def call(after_name: str, field: str = "") -> str:
            each = (
                f"{_literal(x)} {field} {self._mark(after_name, x)} {arguments[x]}"
                for x in arguments
            )
            return self._rule(_any(each))

        usual = call(calls.after_name)
        if calls.has_headers:  # Its first field may come before the name, too.
            opener, field, *rest = self._marks.atoms(calls.after_name)
            # A token that the template lacks may then open the next field, as <|constrain|> does.
            token = f"<[{','.join(map(str, self._other_tokens))}]>?" if self._other_tokens else ""
            other = self._mark(f"{opener}{field} {calls.first}")
            other += " " + call("".join(rest).lstrip(), f'" " {token}')
            first = _any([f"{_SPACE} {self._mark(calls.first)} {usual}", other])
        elif lead and not calls.is_bare:
            first = f"{self._until(_TEXT, calls.first)} {usual}"
        else:
            first = f"{self._mark(calls.first)} {usual}"
        if tools.are_parallel and calls.between is not None:
            first += f" ({self._mark(calls.between)} {usual})*"
        return f"{first} {self._mark(calls.last)}"

    def _arguments(self, calls: Calls, tool: str, schema: Schema) -> str:
        if (layout := calls.arguments) is None:
            required = schema.get("required")
            is_listed = schema.keys().isdisjoint({"patternProperties", "allOf", "anyOf", "oneOf"})
            if (
                is_listed
                and "properties" in schema
                and all(
                    x in properties_of(schema)
                    for x in (required if isinstance(required, list) else ())
                )
            ):  # A function has no use for arguments that it does not declare.
                schema = {"additionalProperties": False, **schema}
            return self._json(tool, {"type": "object", **schema})
        self._is_exact = False

        def argument(key: str, own: Any) -> str:
            values = (self._value(layout, tool, x, schema) for x in branches_of(own, schema))
            return f"{self._mark(layout.before_key)} {_literal(key)} {_any(values)}"

        return self._members(top_of(schema), argument, layout)

    def _members(self, schema: Schema, member: Any, layout: Arguments) -> str:
        """An object's properties in their order. Those that are optional may be missing."""
        properties, required = properties_of(schema), schema.get("required")
        separator, whole, tail = self._mark(layout.separator), "", ""
        for key in reversed(sorted(properties) if layout.are_sorted else properties):
            own = self._rule(member(key, properties[key]))
            if isinstance(required, list) and key in required:
                whole, tail = f"{own} {tail}", f"{separator} {own} {tail}"
            else:
                whole, tail = _any([f"{own} {tail}", whole]), f"({separator} {own})? {tail}"
            whole, tail = self._rule(whole), self._rule(tail)
        return whole

    def _value(self, layout: Arguments, tool: str, branch: Schema, root: Schema) -> str:
        """One alternative for an argument's value, with the marks around it."""
        before, after = self._mark(layout.before_other), self._mark(layout.after_value)
        if len(layout.quote) > 1:
            return f"{before} {self._in_own_quotes(layout, tool, branch, root)} {after}"
        if layout.quote or branch.get("type") not in ("string", None):
            return f"{before} {self._json(tool, branch, is_piece=True)} {after}"
        return f"{self._mark(layout.before_text)} {self._string(branch, layout.after_value)}"

    def _string(self, branch: Schema, closing: str) -> str:
        if "const" in branch:
            return f"{_literal(branch['const'])} {self._mark(closing)}"
        least, most = _bounds(branch, "Length")
        text = f"/(?s:.{{{least},{most}}})/"
        if found := _REGULAR.fullmatch(
            str(branch.get("pattern", "$$"))
        ):  # Others are only checked.
            before, after = ("" if anchor else "(?s:.*)" for anchor in (found[1], found[3]))
            inner = re.sub(r"(\\.)|/", lambda x: x[1] or "\\/", found[2])
            text += f" & /{before}(?:{inner}){after}/"
        if least or found:  # The closing mark must not count towards the string.
            word = _literal(self._marks.words(closing)[0])
            text += f" & ~({_TEXT} {word} {_TEXT})"
        return self._until(text, closing)

    def _in_own_quotes(self, layout: Arguments, tool: str, branch: Schema, root: Schema) -> str:
        """A value like JSON, but with bare keys, and with strings in the model's own quotes."""

        def nested(schema: Any) -> str:
            if (key := (tool, id(schema))) not in self._quoted:  # A schema may refer to itself.
                place, name = len(self._rules), self._rule("")
                self._quoted[key] = name, schema
                own = (
                    self._in_own_quotes(layout, tool, x, root) for x in branches_of(schema, root)
                )
                self._rules[place] = f"{name}: {_any(own)}"
            return self._quoted[key][0]

        kind, colon = branch.get("type"), self._mark(layout.before_other)
        if kind is None:
            return _any(map(nested, _ANY))
        if kind == "string":
            return f"{self._mark(layout.quote)} {self._string(branch, layout.quote)}"
        if kind == "array" and isinstance(items := branch.get("prefixItems"), list):
            return '"[" ' + ' "," '.join(map(nested, items)) + ' "]"'
        if kind == "array":
            return f'"[" {_listed(nested(branch.get("items")), *_bounds(branch, "Items"))} "]"'
        if kind == "object" and properties_of(branch):
            members = self._members(
                branch, lambda k, x: f"{_literal(k)} {colon} {nested(x)}", layout
            )
            return f'"{{" {members} "}}"'
        if kind == "object":
            others = branch.get("additionalProperties")
            member = rf"/[\w.\-]([\w.\- ]{{0,62}}[\w.\-])?/ {colon} {nested(others)}"
            return f'"{{" {_listed(member, 0, 0 if others is False else "")} "}}"'
        return self._json(tool, branch, is_piece=True)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _optional(body: str) -> str:
    return f"({body})?" if body.strip() else ""


def _any(choices: Iterable[str]) -> str:
    return "(" + " | ".join(x.strip() or '""' for x in choices) + ")"


def _bounds(schema: Schema, what: str) -> tuple[int, int | str]:
    least, most = schema.get(f"min{what}"), schema.get(f"max{what}")
    return least if type(least) is int else 0, most if type(most) is int else ""


def _listed(item: str, least: int, most: int | str) -> str:
    if most == 0:
        return ""
    more = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
    items = f'{item} ("," {item}){more}' if most != 1 else item
    return items if least else f"({items})?"
