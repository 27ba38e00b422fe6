"""Runs a template in Jinja's sandbox, with the functions that transformers gives it."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flambeau._errors import InputError, UnsupportedError

_SAFE_JINJA = 3, 1, 6


def render(source: str, values: dict[str, Any]) -> str:
    if tuple(int(x) for x in jinja2.__version__.split(".")[:3] if x.isdigit()) < _SAFE_JINJA:
        raise UnsupportedError("templates can escape this Jinja's sandbox; install jinja2>=3.1.6")
    with _running_template():
        return _compiled(source).render(values)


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
