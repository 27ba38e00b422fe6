"""The options of one call. This module checks names and types, and the engine checks ranges."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from typing import Any

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau.llm._image_parts import MOST_PIXELS
from flambeau.llm._parsing.tools import Tools

_INTEGER, _NUMBER = (numbers.Integral, "an integer"), (numbers.Real, "a number")
_TOKENS = (numbers.Integral | Collection, "a token id, or a list of them")
DECODING: dict[str, tuple[Any, str]] = {
    "repetition_penalty": _NUMBER,
    "no_repeat_ngram_size": _INTEGER,
    "encoder_no_repeat_ngram_size": _INTEGER,
    "min_length": _INTEGER,
    "min_new_tokens": _INTEGER,
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "bad_words_ids": (Collection, "lists of token ids"),
    "forced_bos_token_id": _TOKENS,
    "forced_eos_token_id": _TOKENS,
    "num_beams": _INTEGER,
    "length_penalty": _NUMBER,
    "early_stopping": (bool | str, 'True, False or "never"'),
    "renormalize_logits": (bool, "True or False"),
}
"""The options whose defaults come from the checkpoint, under transformers' names."""
_EARLY_STOPPING = {
    False: _runtime.EarlyStopping.HEURISTIC,
    True: _runtime.EarlyStopping.AT_ONCE,
    "never": _runtime.EarlyStopping.NEVER,
}
_KINDS: dict[str, tuple[Any, str]] = {
    "max_new_tokens": _INTEGER,
    "temperature": _NUMBER,
    "top_k": _INTEGER,
    "top_p": _NUMBER,
    "min_p": _NUMBER,
    **DECODING,
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "logit_bias": (Mapping, "a mapping of token ids to numbers"),
    "seed": (numbers.Integral, "an integer that is not negative"),
    "logprobs": _INTEGER,
    "prompt_logprobs": (bool, "True or False"),
    "stop_tokens": (Collection, "token ids; `stop` takes strings"),
    "max_batch": _INTEGER,
    "prefill_chunk": _INTEGER,
    "speculate": (bool, "True or False"),
    "cache_salt": (str, "a string"),
    "n": (numbers.Integral, "an integer from 1 to 1024"),
    "stop": (Collection, "a string or strings, none of them empty"),
    "skip_special_tokens": (bool, "True or False"),
    "source_language": (str, "a language's code"),
    "target_language": (str, "a language's code"),
    "json_schema": (Mapping, "a mapping"),
    "tools": (Collection, "a list"),
    "tool_choice": (str | Mapping, '"auto", "none", "required" or one of the tools'),
    "parallel_tool_calls": (bool, "True or False"),
    "documents": (Collection, "a list"),
    "chat_template_kwargs": (Mapping, "a mapping of names to values"),
}


class ContextError(InputError):
    """The prompt and the reply do not fit in the model's context, or in the KV cache."""


class Options:
    def __init__(
        self, options: Mapping[str, Any], defaults: _runtime.RequestOptions | None = None
    ) -> None:
        """None stands for an option's default. It changes and keeps `defaults`."""
        if unknown := [name for name in options if name not in _KINDS]:
            raise InputError(f"there is no option '{unknown[0]}'; there are {', '.join(_KINDS)}")
        self.native = defaults or _runtime.RequestOptions()
        self.most_pixels = MOST_PIXELS
        self.languages: dict[str, str] = {}
        self.n: int | None = None
        self.stop: list[str] = []
        self.skips_special_tokens = False
        self.stop_tokens: list[int] | None = None
        self.json_schema: dict[str, Any] | None = None
        self.variables: dict[str, Any] = {}
        self.most_tokens: int | None = None
        """If set, a reply may have so many tokens, or as many as fit, whichever is less."""
        self.tools: Tools | None = None
        """It is set if the reply is to be taken apart, even if there are no tools."""
        self._tool_choice: Any = None
        self._are_parallel = True
        for name, value in options.items():
            kind, expected = _KINDS[name]
            try:
                if value is None or (isinstance(value, kind) and self._set(name, value)):
                    continue
            except TypeError:  # An item has another type, or a number is too large.
                pass
            raise InputError(f"expected {name} to be {expected}, got {value!r:.80}")
        if (options.get("num_beams") or 1) > 1 and (
            options.get("temperature") or self.json_schema is not None
        ):
            raise InputError("num_beams cannot go with a temperature or a json_schema")
        if options.get("min_length") is not None and options.get("min_new_tokens") is None:
            self._set("min_new_tokens", 0)  # The checkpoint's would take precedence.
        if self._tool_choice == "none":
            self.variables["tools"] = self._tool_choice = None

    def parse_replies(self) -> None:
        given = self.variables.get("tools")
        if not isinstance(given, list | tuple | None):
            raise InputError(f"expected tools to be a list, got {given!r:.80}")
        self.tools = Tools(given, self._tool_choice, self._are_parallel)

    @property
    def constrains_calls(self) -> bool:
        return self._tool_choice not in (None, "auto") or not self._are_parallel

    def _set(self, name: str, value: Any) -> bool:
        """Returns whether the value is valid."""
        match name:
            case "n":
                self.n = int(value)
                return 1 <= self.n <= 1024
            case "stop":
                self.stop = [value] if isinstance(value, str) else list(value)
                return all(isinstance(text, str) and text for text in self.stop)
            case "skip_special_tokens":
                self.skips_special_tokens = value
            case "json_schema":
                self.json_schema = dict(value)
            case "tools" | "documents":
                self.variables[name] = value
            case "tool_choice":
                self._tool_choice = value
            case "parallel_tool_calls":
                self._are_parallel = value
            case "chat_template_kwargs":
                self.variables.update(**value)
            case "seed":
                self.native.seed = int(value) % 2**64
                return int(value) >= 0
            case "stop_tokens":
                tokens = value.tolist() if hasattr(value, "tolist") else list(value)
                self.stop_tokens = self.native.stop_tokens = tokens
                return all(isinstance(token, numbers.Integral) for token in tokens)
            case "logit_bias":
                self.native.logit_bias = dict(value)
                return all(isinstance(token, numbers.Integral) for token in value)
            case "source_language" | "target_language":
                self.languages[name] = value
            case _ if name in DECODING:
                setattr(self.native.decoding, name, _as_stored(name, value))
            case _:
                setattr(self.native, name, value)
        return True


def _as_stored(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "early_stopping":
        return _EARLY_STOPPING.get(value)
    if name == "bad_words_ids":
        return [token for word in value for token in (*word, -1)]
    if DECODING[name] is _TOKENS:
        return list(value) if isinstance(value, Collection) else [value]
    return value
