"""Renders chat templates, with the variables and functions that transformers gives them.

A template is untrusted code, so it runs in Jinja's sandbox and is given only plain data.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flambeau._errors import InputError, UnsupportedError

_SAFE_JINJA = 3, 1, 6
_END_OF_MESSAGE = "\U000f0000 "  # A private-use character, and a space that reveals any trimming.
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_MEDIA = re.compile("(input_)?(image|video|audio|file)(s|_url|_embeds|_pil)?")
_DEEPEST_NESTING, _MOST_VALUES = 100, 100_000


def render(
    templates: Mapping[str, str],
    messages: Any,
    own_variables: dict[str, Any],
    variables: dict[str, Any],
    escape: Callable[[str], str],
    in_parts: bool = False,
) -> str:
    """`escape` is applied to each text in `variables` and in the non-assistant messages.

    A processor's template takes each message's content `in_parts`, which may be bare images.
    """
    continued = variables.pop("continue_final_message", False)
    if continued and variables.get("add_generation_prompt"):
        raise InputError("continue_final_message cannot go with add_generation_prompt")
    values = {"add_generation_prompt": not continued, **own_variables, **_plain(variables, escape)}
    for name in ("tools", "documents"):
        items = values.setdefault(name, None)
        if items is not None and not (
            isinstance(items, list) and all(type(x) is dict for x in items)
        ):
            raise InputError(f"expected {name} to be a list of dicts, such as JSON schemas")
    chat = values["messages"] = [_message(each, escape, in_parts) for each in _plain(messages, str)]
    uses_tools = values["tools"] is not None and "tool_use" in templates
    source = templates.get("tool_use" if uses_tools else "default")
    if source is None:
        raise InputError("the model has no chat template; give it plain text")
    if tuple(int(x) for x in jinja2.__version__.split(".")[:3] if x.isdigit()) < _SAFE_JINJA:
        raise UnsupportedError("templates can escape this Jinja's sandbox; install jinja2>=3.1.6")
    if continued:
        _mark_end(chat[-1], continued if isinstance(continued, str) else "content")
    with _running_template():
        try:
            text = _compiled(source).render(values)
        except Exception:
            _make_plainer(chat, values["tools"] or ())
            text = _compiled(source).render(values)
    return _up_to_the_mark(text) if continued else text


def _make_plainer(chat: list[Any], tools: Any) -> None:
    """Some templates fail on a tool with no description, on an empty list of calls, or on both text
    and reasoning before a call, though their own model writes that."""
    for tool in tools:
        tool.get("function", tool).setdefault("description", "")
    for message in chat:
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif message.get("reasoning_content") and message["content"]:
            joined = f"{message['reasoning_content']}\n{message['content']}"
            message.update(dict.fromkeys(REASONING_FIELDS, joined), content="")


@functools.lru_cache
def variables_of(source: str) -> set[str]:
    return {node.name for node in _parsed(source).find_all(jinja2.nodes.Name)}


def literal_text_of(source: str) -> str:
    """The literal strings that a template writes or compares with, joined by NULs."""
    tree = _parsed(source)
    texts = [node.data for node in tree.find_all(jinja2.nodes.TemplateData)]
    return "\0".join([*texts, *(str(node.value) for node in tree.find_all(jinja2.nodes.Const))])


@contextlib.contextmanager
def _running_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template's expressions raise what Python's do.
        raise InputError(f"the chat template fails: {error}") from None


def _mark_end(message: dict[str, Any], field: str) -> None:
    """Marks the end of the field that the reply is to continue."""
    value = message.get(field)
    places = [(message, field)]
    if field in REASONING_FIELDS:
        places = [(message, name) for name in REASONING_FIELDS if message.get(name) == value]
    if isinstance(value, list):
        places = [(part, "text") for part in value if isinstance(part, dict) and "text" in part]
        places = places[-1:]
    if not places or not all(isinstance(holder.get(name), str) for holder, name in places):
        raise InputError(f"the final message has no text in {field!r:.80} to continue")
    for holder, name in places:
        holder[name] += _END_OF_MESSAGE


def _up_to_the_mark(text: str) -> str:
    end = text.rfind(_END_OF_MESSAGE.strip())
    if end < 0:
        raise InputError("the chat template leaves out the text that is to be continued")
    return text[:end] if text.startswith(_END_OF_MESSAGE, end) else text[:end].rstrip()


def _fields_of(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else None


def _plain(data: Any, escape: Callable[[str], str]) -> Any:
    """Rebuilds the data from JSON's types, since another object's methods could do anything."""
    seen = itertools.count(1)

    def rebuilt(value: Any, depth: int) -> Any:
        if next(seen) > _MOST_VALUES:
            raise InputError(f"the chat's data has more than {_MOST_VALUES} values")
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return escape(str.__str__(value))
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if depth == _DEEPEST_NESTING:
            raise InputError(f"the chat's data is nested more than {_DEEPEST_NESTING} levels deep")
        if isinstance(value, list | tuple):
            return [rebuilt(item, depth + 1) for item in value]
        fields = value if isinstance(value, Mapping) else _fields_of(value)
        if fields is None:
            return f"<{type(value).__name__}>"
        return {rebuilt(key, depth + 1): rebuilt(item, depth + 1) for key, item in fields.items()}

    return rebuilt(data, 0)


def _message(given: dict[str, Any], escape: Callable[[str], str], in_parts: bool) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("tool_calls"):  # Clients leave out the content, which many templates join.
        message.setdefault("content", "")
    _refuse_media(message, [{"type": "image"}] if in_parts else [])
    if in_parts and isinstance(message.get("content"), str):
        message["content"] = [{"type": "text", "text": message["content"]}]
    if message.get("role") != "assistant":
        message = _plain(message, escape)
    # Some templates read a model's reasoning as `thinking`, and others as `reasoning_content`.
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _refuse_media(message: dict[str, Any], allowed: list[Any]) -> None:
    """A template would write only a placeholder, and the model would answer without seeing it."""
    content = message.get("content")
    parts = [x for x in content if x not in allowed] if isinstance(content, list) else [content]
    if message.get("role") == "tool":  # Its result may be any JSON, such as {"files": [...]}.
        listed = (x for x in parts if isinstance(x, dict) and x is not content)
        parts = [{"type": x.get("type")} for x in listed]
    for part in (each for each in [message, *parts] if isinstance(each, dict)):
        for name in [part.get("type"), *(key for key, value in part.items() if value)]:
            if _MEDIA.fullmatch(str(name)):
                raise InputError(f"a message has a part of the kind '{name}'; only text is read")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


class _Namespace(jinja2.utils.Namespace):
    """Refuses names that start with an underscore, which could override Python's own."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


class _Dict(SimpleNamespace):
    """Makes dicts without exposing the `dict` class, whose methods could mutate them."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _parsed(source: str) -> jinja2.nodes.Template:
    with _running_template():
        return _environment().parse(source)


@functools.lru_cache
def _compiled(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@functools.cache
def _environment() -> jinja2.Environment:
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
    return jinja
