"""What a model that generates and an encoder have in common."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau.llm._extras import needing

if TYPE_CHECKING:
    from flambeau.llm._text import Text

Native = TypeVar("Native", _runtime.Engine, _runtime.Encoder)


class Runner(Generic[Native]):
    def __init__(self, model: _runtime.Model, make: Callable[[], Native]) -> None:
        self._model = model
        self._make: Callable[[], Native] = make
        self._natives: dict[int, Native] = {os.getpid(): make()}

    @property
    def native(self) -> Native:
        """A fork may cut off a step, so a child process has one of its own."""
        if os.getpid() not in self._natives:
            self._natives.setdefault(os.getpid(), self._make())
        return self._natives[os.getpid()]

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return self._model.asset("text.json") is not None

    @functools.cached_property
    def text(self) -> Text:
        tokenizer, settings = map(self._model.asset, ("tokenizer.json", "text.json"))
        if tokenizer is None or settings is None:
            raise InputError("the model has no tokenizer; it works only in token ids")
        with needing("serve"):
            from flambeau.llm._text import Text

        return Text(tokenizer, settings)
