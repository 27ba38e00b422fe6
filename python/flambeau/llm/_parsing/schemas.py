"""What a JSON schema allows."""

from __future__ import annotations

from typing import Any

Schema = dict[str, Any]
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}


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
