"""The tools of a request, and the calls of them in a reply."""

from __future__ import annotations

import secrets
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from flambeau._errors import InputError
from flambeau.llm._parsing.schemas import Schema


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


def call_entry(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """As it stands among a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    """Some templates take only ids of nine letters or digits."""
    letters = string.ascii_letters + string.digits
    return ToolCall("".join(secrets.choice(letters) for _ in range(9)), name, arguments)


class Tools:
    def __init__(self, given: Any, choice: Any, are_parallel: bool) -> None:
        """`given` and `choice` are as in OpenAI's chat API."""
        functions = [x.get("function", x) if isinstance(x, Mapping) else x for x in given or ()]
        self.schemas: dict[str, Schema] = {}
        """For the arguments of each tool that may be called."""
        for function in functions:
            name = function.get("name") if isinstance(function, Mapping) else None
            if not isinstance(name, str) or not name or name in self.schemas:
                raise InputError(f"each of the tools needs a name of its own, got {function!r:.80}")
            self.schemas[name] = function.get("parameters") or {"properties": {}}
            if not isinstance(self.schemas[name], dict):
                raise InputError(f"the parameters of the tool {name!r:.80} are no JSON schema")
        self.are_parallel, self.is_forced = are_parallel, choice not in (None, "auto")
        if choice not in (None, "auto", "required"):
            named = choice.get("function", choice) if isinstance(choice, Mapping) else None
            name = named.get("name") if isinstance(named, Mapping) else None
            if not isinstance(name, str) or name not in self.schemas:
                raise InputError(
                    'expected tool_choice to be "auto", "none", "required" or one of the tools, '
                    f"got {choice!r:.80}"
                )
            self.schemas, self.are_parallel = {name: self.schemas[name]}, False
        if self.is_forced and not self.schemas:
            raise InputError("tool_choice asks for a call, but there are no tools")
        is_strict = any(function.get("strict") for function in functions)
        self.need_grammar = bool(self.schemas) and (self.is_forced or is_strict or not are_parallel)
