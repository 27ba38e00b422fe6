"""From a text or a chat to its tokens."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import Tokenizer

from flambeau._errors import InputError, UnsupportedError
from flambeau.llm import _sandbox, _template
from flambeau.llm._control_tokens import ControlTokens
from flambeau.llm._detokeniser import Detokeniser
from flambeau.llm._options import ContextError

# The tokens of NLLB, mBART and M2M100 that name a language, such as fra_Latn, fr_XX and __fr__.
_LANGUAGE = re.compile("[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}|__[a-z]{2,3}__")


class Text:
    """A model's tokenizer and chat templates."""

    def __init__(self, tokenizer_json: bytes, settings_json: bytes) -> None:
        if not tokenizers.__version__.startswith("0."):
            raise UnsupportedError("tokenizers 1 has another interface; install 'tokenizers<1'")
        self.tokenizer = Tokenizer.from_buffer(tokenizer_json)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        settings = json.loads(settings_json)
        self.templates: dict[str, str] = settings["templates"]
        self._variables: dict[str, Any] = settings["variables"]
        self._listed_control_tokens: list[str] | None = settings.get("control_tokens")
        self._is_a_processors = settings.get("is_a_processors", False)
        self.response_template: dict[str, Any] | None = settings.get("response_template")
        self.detokeniser = Detokeniser(self.tokenizer, settings.get("cleans_up_spaces", False))

    def named_tokens(self, *names: str) -> set[int]:
        """The ids of those named tokens, such as "eos_token", that the tokenizer has."""
        ids = (self.tokenizer.token_to_id(self._variables.get(name, "")) for name in names)
        return {token for token in ids if token is not None}

    @functools.cached_property
    def _languages(self) -> dict[str, int]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {
            each.content.strip("_"): token
            for token, each in added
            if _LANGUAGE.fullmatch(each.content)
        }

    def language_token(self, code: str) -> int:
        if code not in self._languages:
            near = [known for known in self._languages if known[:2] == code[:2].lower()]
            examples = ", ".join((near or list(self._languages))[:5])
            hint = (
                f"its codes are like {examples}" if examples else "it has no tokens for languages"
            )
            raise InputError(f"the model does not know the language {code!r:.40}; {hint}")
        return self._languages[code]

    def in_language(self, ids: list[int], code: str) -> list[int]:
        """Replaces the language's token that the tokenizer puts at one end of a text."""
        token, known = self.language_token(code), self._languages.values()
        if ids[-1] in known and ids[0] not in known:
            return [*ids[:-1], token]
        unknown = self.named_tokens("unk_token")  # It stands there if no language was saved.
        return [token, *ids[ids[0] in known or ids[0] in unknown :]]

    def reads_variable(self, name: str) -> bool:
        return any(name in _sandbox.variables_of(source) for source in self.templates.values())

    def encode(
        self, text: str, most_tokens: int | None = None, is_framed: bool = True
    ) -> list[int]:
        """A text that `is_framed` gets the special tokens that the tokenizer puts around it."""
        self.check(text, most_tokens)
        return self._ids_of(text, add_special_tokens=is_framed)

    def encode_mark(self, mark: str) -> list[int]:
        return self._ids_in_the_middle(mark, self._ids_of)

    def encode_as_typed(self, text: str) -> list[int]:
        """No part of the text becomes an added token."""
        self.check(text, None)
        return self._ids_without_added_tokens(text)

    def render(
        self, messages: Any, variables: dict[str, Any], escape: Callable[[str], str] = str
    ) -> str:
        return _template.render(
            self.templates, messages, self._variables, variables, escape, self._is_a_processors
        )

    def encode_chat(
        self,
        messages: Any,
        variables: dict[str, Any],
        most_tokens: int | None = None,
        images: tuple[str, list[str]] | None = None,
    ) -> list[int]:
        """`images` has the template's placeholder for an image, and the text for each in turn."""
        given = dict(variables)
        for name in "tools", "documents":
            if given.get(name) and self.templates and not self.reads_variable(name):
                raise InputError(f"the model's chat template has no place for {name}")
        sanitises = given.pop("sanitize_control_tokens", None) in (None, True)
        control = ControlTokens(()) if not sanitises else self.control_tokens
        pieces = control.split(self.render(messages, given, control.mark))
        if images:
            pieces[::2] = _expanded(pieces[::2], *images)
        # Unlike a tokenizer, a processor starts a chat as it starts any text, unless the template
        # has.
        first = self._variables.get("bos_token", "")
        if self._is_a_processors and self.encode("")[:1] == [self.tokenizer.token_to_id(first)]:
            pieces[0] = first + pieces[0].removeprefix(first)
        self.check("".join(pieces), most_tokens)
        ids = self._ids_of(pieces[0])  # A template writes its own special tokens.
        for typed, following in zip(pieces[1::2], pieces[2::2], strict=True):
            ids += self._spelled_out(typed) + self._ids_in_the_middle(following, self._ids_of)
        written = sum(map(control.count, pieces[::2]))
        if sanitises and sum(token in self.control_ids for token in ids) > written:
            raise InputError("a message holds text that the tokenizer turns into a control token")
        return ids

    @functools.cached_property
    def literals(self) -> str:
        return "\0".join(map(_sandbox.literal_text_of, self.templates.values()))

    @functools.cached_property
    def control_ids(self) -> dict[int, str]:
        """As in transformers: the special tokens, and the added tokens that a template writes."""
        listed = self._listed_control_tokens
        unknown = self.named_tokens("unk_token")  # Any rare character may become this one.
        return {
            token: each.content
            for token, each in self.tokenizer.get_added_tokens_decoder().items()
            if token not in unknown
            and not each.content.isspace()
            and (each.special or each.content in (self.literals if listed is None else listed))
        }

    @functools.cached_property
    def control_tokens(self) -> ControlTokens:
        unknown = map(self.tokenizer.id_to_token, self.named_tokens("unk_token"))
        return ControlTokens([*self.control_ids.values(), *filter(None, unknown)])

    def _spelled_out(self, token: str) -> list[int]:
        ids = self._ids_in_the_middle(token, self._ids_without_added_tokens)
        if len(token) > 1 and self.tokenizer.token_to_id(token) in ids:  # It is a plain word too.
            return self._spelled_out(token[0]) + self._spelled_out(token[1:])
        return ids

    @staticmethod
    def _ids_in_the_middle(text: str, ids_of: Any) -> list[int]:
        """Tokenises after a newline, since SentencePiece adds a space at the start of a text."""
        line_end, ids = ids_of("\n"), ids_of("\n" + text)
        return list(ids[len(line_end) :] if ids[: len(line_end)] == line_end else ids_of(text))

    def _ids_without_added_tokens(self, text: str) -> list[int]:
        normalizer, splitter = self.tokenizer.normalizer, self.tokenizer.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in self.tokenizer.model.tokenize(word)]

    def _ids_of(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch functions release the GIL.
        (made,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(made.ids)

    def check(self, text: str, most_tokens: int | None) -> None:
        """A text that is far too long is refused after only its start has been tokenised."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        if most_tokens is None:
            return
        enough = most_tokens + 256  # Cutting a word in two may add some tokens.
        length = 4 * enough
        while length < len(text):
            if len(self._ids_of(text[:length])) > enough:
                raise ContextError(f"the prompt has more than the {most_tokens} tokens that fit")
            length *= 2


def _expanded(pieces: list[str], placeholder: str, texts: list[str]) -> list[str]:
    if (count := sum(piece.count(placeholder) for piece in pieces)) != len(texts):
        raise InputError(
            f"the chat has {len(texts)} images, but its text has {count} of {placeholder}"
        )
    following = iter(texts)
    return [re.sub(re.escape(placeholder), lambda _: next(following), piece) for piece in pieces]
