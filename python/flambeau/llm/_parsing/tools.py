"""The tools of a request, and the calls of them in a reply."""

from __future__ import annotations

import secrets
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from flambeau._errors import InputError

Schema = dict[str, Any]
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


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


def type_of(value: Any) -> str:
    """As a JSON schema names it."""
    return _TYPES[type(value)]


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def top_of(schema: Schema) -> Schema:
    """A tool's schema may be only a reference to the one that has its arguments."""
    return next(iter(branches_of(schema, schema)), {})


def branches_of(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows. Each has at most one `type`, and no `enum`."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, dict):
            found.append({})
        elif isinstance(reference := each.get("$ref"), str):
            if reference not in seen:
                seen.add(reference)
                pending.append(_resolved(reference, root))
        elif "const" in each or isinstance(each.get("enum"), list):
            values = [each["const"]] if "const" in each else each["enum"]
            found += [{"type": type_of(x), "const": x} for x in values]
        elif isinstance(kinds := each.get("type"), list):
            found += [{**each, "type": str(kind)} for kind in kinds]
        elif "type" in each:
            found.append({**each, "type": str(kinds)})
        elif isinstance(parts := each.get("anyOf") or each.get("oneOf") or each.get("allOf"), list):
            pending += parts
        else:
            found.append({**each, "type": "object"} if "properties" in each else each)
    return found


def _resolved(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root
