"""Renders a chat, with the variables that transformers gives a template.

A template is untrusted code, so it is given only plain data.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flambeau._errors import InputError
from flambeau.llm import _sandbox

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
    if continued:
        _mark_end(chat[-1], continued if isinstance(continued, str) else "content")
    try:
        text = _sandbox.render(source, values)
    except InputError:
        _make_plainer(chat, values["tools"] or ())
        text = _sandbox.render(source, values)
    return _up_to_the_mark(text) if continued else text


def _make_plainer(chat: list[Any], tools: Any) -> None:
    """Some templates fail on a tool with no description, on an empty list of calls, or on both text
    and reasoning before a call, though their own model writes that."""
    for tool in tools:
        if isinstance(function := tool.get("function", tool), dict):
            function.setdefault("description", "")
    for message in chat:
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif message.get("reasoning_content") and message["content"]:
            joined = f"{message['reasoning_content']}\n{message['content']}"
            message.update(dict.fromkeys(REASONING_FIELDS, joined), content="")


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
