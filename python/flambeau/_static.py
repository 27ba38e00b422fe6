"""The static part (the context) of a class that is registered as a PyTorch pytree node.

An export fixes that part, so the artifact stores it as text, and each call must match it.
"""

from __future__ import annotations

import enum
import json
import sys
import types
from collections.abc import Mapping
from typing import Any

_DEEPEST = 12  # An object may refer to itself.


def split(value: Any) -> tuple[list[Any], str] | None:
    """The children and the static part, if the value's class is a user's and is registered."""
    pytree = sys.modules.get("torch.utils._pytree")
    node = pytree and pytree.SUPPORTED_NODES.get(type(value))
    if not node or type(value).__module__ in ("builtins", "collections"):
        return None
    children, context = node.flatten_fn(value)
    return list(children), describe_context(type(value), context)


def describe_context(cls: type, context: Any) -> str:
    """Serialises the context as a `.pt2` file does, where that format can hold it."""
    form = sys.modules["torch.utils._pytree"].SUPPORTED_SERIALIZED_TYPES.get(cls)
    if form and form.to_dumpable_context and cls.__module__ != "collections":
        context = form.to_dumpable_context(context)
        if isinstance(context, str):
            return context
    return json.dumps(_plain(context, _DEEPEST))


def are_equal(first: str, second: str) -> bool:
    """Compares two contexts, ignoring white space and the order of keys."""

    def canonical(text: str) -> str:
        return json.dumps(json.loads(text), sort_keys=True)

    try:
        return first == second or canonical(first) == canonical(second)
    except ValueError:
        return False


def _plain(x: Any, depth: int) -> Any:
    """Converts to JSON's types. Objects use fields: a `repr` may hide some, or show an address."""
    if isinstance(x, enum.Enum):
        name = f"{type(x).__module__}:{type(x).__qualname__}"
        return {"__enum__": True, "fqn": name, "name": x.name}
    if x is None or isinstance(x, str | int | float):
        return x
    if isinstance(x, type | types.BuiltinFunctionType | types.ModuleType) or depth == 0:
        return getattr(x, "__name__", type(x).__name__)
    if hasattr(x, "tolist"):
        return _plain(x.tolist(), depth)

    def inner(y: Any) -> Any:
        return _plain(y, depth - 1)

    if isinstance(x, types.FunctionType):
        closure = [cell.cell_contents for cell in x.__closure__ or ()]
        return inner([x.__qualname__, x.__code__.co_firstlineno, x.__defaults__, closure])
    slots = [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ())]
    fields = {name: getattr(x, name, None) for name in slots if not name.startswith("__")}
    fields |= getattr(x, "__dict__", {})
    contents: Any = None if fields else repr(x)
    if isinstance(x, Mapping):
        contents = {str(key): inner(x[key]) for key in x}
    elif isinstance(x, tuple | list):
        contents = list(map(inner, x))
    elif isinstance(x, set | frozenset):
        contents = sorted(map(inner, x), key=repr)
    return [type(x).__name__, inner(fields), contents] if fields else contents
