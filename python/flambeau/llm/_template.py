"""Chat templates, which see what they see in transformers. A template is code from a stranger, so
it runs in Jinja's sandbox and is given only plain data."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flambeau._errors import InputError, UnsupportedError

_SAFE_JINJA = 3, 1, 6
_END_OF_MESSAGE = "\U000f0000"  # A character for private use.


def render(
    templates: Mapping[str, str],
    messages: Any,
    variables: dict[str, Any],
    escape: Callable[[str], str],
) -> str:
    """`escape` is applied to each text in the messages, the tools and the documents."""
    continues = variables.pop("continue_final_message", False)
    values = {"add_generation_prompt": not continues, **_plain(variables, str)}
    for name in ("tools", "documents"):
        items = values[name] = _plain(variables.get(name), escape)
        if items is not None and not (
            isinstance(items, list) and all(type(x) is dict for x in items)
        ):
            raise InputError(f"expected {name} to be a list of dicts, such as JSON schemas")
    chat = values["messages"] = [_message(each) for each in _plain(messages, escape)]
    uses_tools = values["tools"] is not None and "tool_use" in templates
    source = templates.get("tool_use" if uses_tools else "default")
    if source is None:
        raise InputError("the model has no chat template; give it plain text")
    if tuple(int(x) for x in jinja2.__version__.split(".")[:3] if x.isdigit()) < _SAFE_JINJA:
        raise UnsupportedError("templates can escape this Jinja's sandbox; install jinja2>=3.1.6")
    try:
        if continues:
            chat[-1]["content"] += _END_OF_MESSAGE
        text = _compiled(source).render(values)
    except Exception as error:  # A template's expressions raise what Python's do.
        raise InputError(f"the chat template fails: {error}") from None
    return text.rpartition(_END_OF_MESSAGE)[0] if continues else text


def _fields_of(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else None


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """Rebuilt from JSON's types, since another object's methods could do anything."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return escape(str.__str__(value))
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        return [_plain(item, escape) for item in value]
    fields = value if isinstance(value, Mapping) else _fields_of(value)
    if fields is None:
        return f"<{type(value).__name__}>"
    return {_plain(key, escape): _plain(item, escape) for key, item in fields.items()}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    # Templates know a model's reasoning by one or the other name.
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's turns for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


class _Namespace(jinja2.utils.Namespace):
    """Names that start with an underscore could stand in for Python's own."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


class _Dict(SimpleNamespace):
    """Makes dicts, without showing the class, whose methods change them."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache
def _compiled(source: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    jinja.filters["tojson"] = (
        lambda x, ensure_ascii=False, indent=None, separators=None, sort_keys=False: json.dumps(
            x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )
    )
    jinja.globals.update(
        raise_exception=_raise,
        strftime_now=lambda form: datetime.now().strftime(form),
        dict=_Dict(fromkeys=lambda *args: dict.fromkeys(*args)),
        namespace=_Namespace,
    )
    return jinja.from_string(source)
