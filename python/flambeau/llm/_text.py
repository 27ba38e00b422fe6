"""Between text and tokens."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from flambeau._errors import InputError

Messages = Sequence[Mapping[str, Any]]


class TextStream:
    """A character that spans several tokens comes when it is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder = tokenizer, DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._sent = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        piece: str = self._decoder.step(self._tokenizer, token) or ""
        self._sent += len(piece)
        return piece

    def finish(self) -> str:
        return str(self._tokenizer.decode(self._ids))[self._sent :]


class Text:
    def __init__(
        self, tokenizer_json: str, template: str | None, variables: dict[str, Any]
    ) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.template, self._variables = template, variables

    def encode(self, prompt: str | Messages) -> list[int]:
        # A template writes its own special tokens.
        is_plain = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        return list(self._tokenizer.encode(text, add_special_tokens=is_plain).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def stream(self) -> TextStream:
        return TextStream(self._tokenizer)

    def _render(self, messages: Messages) -> str:
        if self.template is None:
            raise InputError("the model has no chat template; give it plain text")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **style: json.dumps(
            x, **{"ensure_ascii": False, **style}
        )
        jinja.globals.update(raise_exception=_object, strftime_now=datetime.now().strftime)
        try:
            template = jinja.from_string(self.template)
            return template.render(self._variables, messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template fails: {error}") from None


def _object(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
