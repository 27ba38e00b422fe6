"""Wraps the native engine to take and return text. `LLM` and the server are both built on it."""

from __future__ import annotations

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flambeau import _runtime
from flambeau._errors import InputError
from flambeau._model import Model
from flambeau.llm import _image_parts
from flambeau.llm._extras import needing
from flambeau.llm._images import Encoded, ImageEncoder
from flambeau.llm._options import ContextError, Options
from flambeau.llm._reply import ReplyStream
from flambeau.llm._runner import Runner

if TYPE_CHECKING:
    from flambeau.llm._grammar import Grammar, Grammars
    from flambeau.llm._parsing.format import ReplyFormat


class Prompt(NamedTuple):
    ids: list[int]
    stop_tokens: list[int]
    continues: bool
    """Whether the reply goes on from the prompt's text, and so keeps its first space."""
    images: list[_runtime.Image]


class TextEngine(Runner[_runtime.Engine]):
    def __init__(self, model: Model, cache_bytes: int | None) -> None:
        settings = _runtime.Generation.of(model._native)
        assert settings is not None
        self.settings, self._methods = settings, model
        size = check_cache_bytes(cache_bytes)
        super().__init__(model._native, functools.partial(_runtime.Engine, model._native, size))

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """Includes the tokenizer's EOS, since a fine-tuned model often lists only its base's."""
        return sorted({*self.settings.stop_tokens, *self.text.named_tokens("eos_token")})

    @functools.cached_property
    def grammars(self) -> Grammars:
        from flambeau.llm._grammar import Grammars

        return Grammars(self.text, self.settings.vocabulary, self.end_tokens)

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        with needing("serve"):
            from flambeau.llm._parsing.format import ReplyFormat

        return ReplyFormat(self.text, self.end_tokens)

    def grammar_task(self, options: Options) -> str | None:
        """What `grammars.of` takes, if the options constrain the reply."""
        tools, form = options.tools, self.reply_format if options.tools else None
        if tools is None and options.constrains_calls:
            raise InputError("tool_choice and parallel_tool_calls are for chat and stream_chat")
        is_free = options.json_schema is None and not (tools and tools.need_grammar)
        if tools and form and tools.schemas:
            form.require_calls(is_free)
        if is_free:
            return None
        from flambeau.llm._grammar import task_for

        return task_for(options.json_schema, tools, form)

    @functools.cached_property
    def sampling(self) -> dict[str, Any]:
        """The sampling options that the checkpoint recommends, if any."""
        return dict(json.loads(self._model.asset("sampling.json") or "{}"))

    def options(self, /, **given: Any) -> Options:
        """Those that are not given are as the checkpoint sets them."""
        options = Options(given, self.native.default_options())
        if "target_language" in options.languages:
            token = self.text.language_token(options.languages["target_language"])
            options.native.decoding.forced_bos_token_id = [token]
        if options.languages and not self.settings.start_tokens:
            raise InputError("languages are for an encoder-decoder, such as NLLB")
        return options

    @property
    def longest_prompt(self) -> int:
        """No prompt of more tokens fits, in the context or in the cache."""
        if self.settings.start_tokens:  # The prompt goes to an encoder.
            pages = self.native.statistics()["pages"]
            return self.settings.source_positions or _runtime.PAGE_TOKENS * pages
        return self.native.room_after(0)

    @functools.cached_property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self._methods)

    def encode(
        self, prompt: Any, options: Options, most_tokens: int | None = None
    ) -> tuple[list[int], list[_runtime.Image]]:
        if not is_prompt(prompt):
            raise InputError(f"expected a text, token ids or chat messages, got {prompt!r:.80}")
        if is_ids(prompt):
            return list(map(int, prompt)), []
        if isinstance(prompt, str):
            return self.text.encode(prompt, most_tokens), []
        messages, sources = _image_parts.without_images(prompt)
        with needing("images"):
            images = self._encode_images(sources, options)
        texts = (self._image_encoder.placeholder, [x.text for x in images]) if images else None
        ids = self.text.encode_chat(messages, options.variables, most_tokens, texts)
        return ids, [x.image for x in images]

    def _encode_images(self, sources: list[Any], options: Options) -> list[Encoded]:
        """It stops as soon as they cannot fit, since each may take seconds."""
        images: list[Encoded] = []
        for source in sources:
            encoder, image = self._image_encoder, _image_parts.decode(source, options.most_pixels)
            images.append(encoder.encode(image, options.native.cache_salt))
            if sum(x.tokens for x in images) > self.longest_prompt:
                raise ContextError(
                    f"the images have more than the {self.longest_prompt} tokens that fit"
                )
        return images

    def prompt_of(self, given: Any, options: Options, most_tokens: int | None = None) -> Prompt:
        is_chat, vocabulary = _holds_only(given, _is_message), self.settings.vocabulary
        if not is_chat and any(map(options.variables.get, ("tools", "documents"))):
            raise InputError("tools and documents go into a chat template; pass a list of messages")
        if options.tools and not is_chat:
            raise InputError(f"expected a list of chat messages, got {given!r:.80}")
        ids, images = self.encode(given, options, most_tokens)
        if "source_language" in options.languages:
            ids = self.text.in_language(ids, options.languages["source_language"])
        if strays := [token for token in ids if not 0 <= token < vocabulary]:
            raise InputError(f"expected token ids from 0 to {vocabulary - 1}, got {strays[0]}")
        stop_tokens = options.stop_tokens
        if stop_tokens is None:
            stop_tokens = self.settings.stop_tokens if is_ids(given) else self.end_tokens
        is_open = not is_chat or options.variables.get("continue_final_message")
        continues = False
        if is_open and self.has_tokenizer and not self.settings.start_tokens:
            detokeniser = self.text.detokeniser
            continues = detokeniser.decode(ids[-8:], detokeniser.special) != ""
        return Prompt(ids, stop_tokens, continues, images)

    def submit(
        self, prompt: Prompt, options: Options, grammar: Grammar | None, choice: int
    ) -> ReplyStream:
        """Starts one reply. `choice` is its index among the replies to one prompt."""
        text, stop_tokens = None, [*prompt.stop_tokens, *(grammar.stop_tokens if grammar else ())]
        parser, written, marks = None, list[int](), set[int]()
        if options.tools:
            form = self.reply_format
            is_reasoning = form.opens_reasoning(prompt.ids, prompt.continues)
            parser, marks = form.parser(options.tools, is_reasoning, prompt.continues), form.tokens
            if is_reasoning:
                written = self.text.encode_mark(form.sections.before_reasoning.strip())
            stop_tokens += form.end_tokens if options.tools.schemas else ()
        if self.has_tokenizer or options.stop:
            hidden = self._hidden_tokens(options) - marks
            text = self.text.detokeniser.stream(prompt.continues, hidden)
            # A stop string that spells a hidden token would never be seen in the text.
            stop_tokens += hidden.intersection(map(self.text.tokenizer.token_to_id, options.stop))
        options.native.stop_tokens = stop_tokens
        if options.most_tokens is not None:
            room = self.room_after(prompt, min(options.most_tokens, 1))
            options.native.max_new_tokens = min(options.most_tokens, room)
        mask, check = (grammar.new_mask(written), grammar.check) if grammar else (None, None)
        request = self.native.submit(prompt.ids, options.native, choice, mask, prompt.images)
        return ReplyStream(self.native, request, text, options, parser, check)

    def room_after(self, prompt: Prompt, wanted: int) -> int:
        """The most new tokens that fit. Raises a ContextError if they are fewer than `wanted`."""
        count = len(prompt.ids)
        if wanted > (room := self.native.room_after(count)):
            raise ContextError(f"a prompt of {count} leaves room for {room} tokens, not {wanted}")
        return room

    def _hidden_tokens(self, options: Options) -> set[int]:
        special = self.text.detokeniser.special
        if options.skips_special_tokens:
            return special
        if not self.settings.start_tokens:
            return set()
        # An encoder-decoder's reply is framed by these.
        named = self.text.named_tokens("bos_token", "eos_token", "pad_token", "unk_token")
        return special & named.union(
            self.settings.start_tokens, options.native.decoding.forced_bos_token_id
        )


def check_cache_bytes(size: Any) -> int:
    is_number = isinstance(size, numbers.Real)
    if size is not None and not (is_number and 1 <= size < 2**62):
        raise InputError(f"expected cache_bytes to be a positive number, got {size!r}")
    return int(size or 0)


def is_prompt(value: Any) -> bool:
    """Whether it is a single prompt, as opposed to a list of prompts."""
    return isinstance(value, str) or is_ids(value) or _holds_only(value, _is_message)


def is_ids(value: Any) -> bool:
    items = value.tolist() if hasattr(value, "tolist") else value
    is_bytes = isinstance(value, bytes | bytearray)
    return not is_bytes and _holds_only(items, lambda item: isinstance(item, numbers.Integral))


def _is_message(value: Any) -> bool:
    """A mapping, a dataclass or a pydantic model."""
    return (
        isinstance(value, Mapping)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "model_dump")
    )


def _holds_only(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and all(map(test, value))
