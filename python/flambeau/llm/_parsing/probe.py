"""Finds a model's marks, by rendering its chat template with and without reasoning and calls."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from flambeau._errors import InputError
from flambeau.llm._parsing.marks import ID, INDEX, NAME, Marks
from flambeau.llm._parsing.syntax import Arguments, Calls, Sections
from flambeau.llm._parsing.tools import call_entry

Render = Callable[[list[Any], dict[str, Any]], str]
"""Takes messages and a template's variables."""

# Words that no template has of its own.
QUESTION, REASONING, ANSWER = "Qquestion", "Qreasoning", "Qanswer"
NAMES, _IDS = ("Qfirst", "Qsecond"), ("Qidentone", "Qidenttwo")
_TEXTS, _NUMBER = {"Qz": "Qtext", "Qa": "Qother"}, 7654321
SAMPLE = {"Qz": "a b", "Qa": {"Qm": [1.5, "c", True]}}
"""Arguments of every type, to test the marks on."""
_SCHEMA = {
    "type": "object",
    "properties": {
        "Qz": {"type": "string", "description": "."},
        "Qa": {"type": "object", "description": "."},
    },
    "required": ["Qz"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": _SCHEMA}}
    for name in NAMES
]
_CLOSING_THOUGHT = re.compile(r"[<\[]/[\w:]*think[\w:]*[>\]]", re.IGNORECASE)


class Probe:
    """Each of its texts is an assistant's turn, from where the model would start to write."""

    def __init__(
        self, render: Render, marks: Marks, end_tokens: list[str], has_tools: bool
    ) -> None:
        self._render, self._marks, self._end_tokens = render, marks, end_tokens
        self._variables: dict[str, Any] = {"tools": TOOLS} if has_tools else {}
        self._head = ""
        prompt = self._text([], add_generation_prompt=True)
        earlier = self._text([_turn(ANSWER), {"role": "user", "content": "."}])
        texts = prompt, earlier, self.turn(ANSWER), self.turn(ANSWER, REASONING)
        self._head = marks.common_start(*filter(None, texts))
        thought = self.turn(ANSWER, REASONING)
        if thought.lstrip().startswith(REASONING) and (words := marks.words(self._head)):
            self._head = self._head[: self._head.rindex(words[-1])]  # Every turn opens reasoning.
        self.prompt = prompt.removeprefix(self._head)
        """What the template writes of a turn before the model does."""

    def turn(self, answer: str, reasoning: str = "", *arguments: Any) -> str:
        """With a call for each of the `arguments`. It is empty if the template fails."""
        return self._text([_turn(answer, reasoning, *arguments)])

    def _text(self, turns: list[Any], **variables: Any) -> str:
        variables = {"add_generation_prompt": False, **self._variables, **variables}
        variables |= {"enable_thinking": True, "thinking": True}
        with contextlib.suppress(InputError):
            text = self._render([{"role": "user", "content": QUESTION}, *turns], variables)
            return text.partition(QUESTION)[2].removeprefix(self._head)
        return ""

    def until_the_end(self, text: str) -> str:
        """Leaves out the token that ends the turn, and all after it."""
        return text[: min((text.index(x) for x in self._end_tokens if x in text), default=None)]

    def sections(self, literals: str) -> Sections:
        """`literals` has the template's own strings."""
        marks, bare_call = self._marks, self.turn("", "", _TEXTS)
        before, _, to_answer = self.turn(ANSWER, REASONING).partition(REASONING)
        before_call, _, to_call = self.turn("", REASONING, _TEXTS).partition(REASONING)
        plain, _, after_answer = self.turn(ANSWER).partition(ANSWER)
        to_answer, before_answer = to_answer.partition(ANSWER)[0], plain
        if to_answer:
            closing = marks.common_start(to_answer, to_call) if NAMES[0] in to_call else to_answer
            if (
                to_answer.endswith(plain)
                and to_answer.removesuffix(plain).strip()
                and plain.strip()
            ):
                closing = to_answer.removesuffix(plain)
            before_answer = to_answer.removeprefix(closing)
        elif NAMES[0] in to_call:  # The template keeps reasoning only before a call.
            before, closing = before_call, to_call.removesuffix(bare_call)
            closing = marks.words(closing)[0] if NAMES[0] in closing else closing
        elif found := _CLOSING_THOUGHT.search(literals):  # It only cuts earlier reasoning out.
            before, closing = found[0].replace("/", "", 1), found[0]
        else:
            before = closing = ""
        if not (before.strip() and closing.strip()):
            before = closing = ""
        for mark in before, closing:
            before_answer = before_answer.replace(mark.strip(), "", 1)
        ending = self.until_the_end(after_answer)
        is_own = ending != after_answer or before_answer.strip()
        return Sections(
            before, closing.strip(), before_answer.strip(), ending.strip() * bool(is_own)
        )

    def calls(self, sections: Sections) -> Calls | None:
        one, two = self.turn("", "", _TEXTS), self.turn("", "", _TEXTS, _TEXTS)
        if not all(word in one for word in (NAMES[0], *_TEXTS, *_TEXTS.values())):
            return None
        first, _, rest = one.partition(NAMES[0])
        first = self._without_empty(sections, first)
        layout, start, end = self._arguments(rest)
        between = two.partition(rest[start:end])[2].partition(NAMES[1])[0]
        last, end_token = self._ending(rest[end:])
        words, header = self._marks.words(rest[:start]), self._marks.words(sections.before_answer)
        return Calls(
            self._generalised(first),
            self._generalised(rest[:start]),
            self._generalised(between) if NAMES[1] in two else None,
            self._generalised(last),
            layout,
            _keys_of(one),
            end_token,
            len(header) == 3 and header[::2] == words[:1] + words[-1:],
        )

    def _without_empty(self, sections: Sections, text: str) -> str:
        """Some templates write the sections even if there is nothing in them."""
        marks = [self._marks.pattern(x) for x in vars(sections).values()]
        empty = r"(?:\s*{})?(?:\s*{})?(?:\s*{}\s*{})?".format(*marks)
        return re.sub("^" + empty, "", text).lstrip()

    def _arguments(self, text: str) -> tuple[Arguments | None, int, int]:
        """How the text's arguments are written, and where they start and end."""
        marks, keys = self._marks, sorted(_TEXTS, key=text.index)
        with contextlib.suppress(ValueError):
            start = text.rindex("{", 0, text.index(keys[0]))
            value, end = json.JSONDecoder().raw_decode(text, start)
            if value == _TEXTS:
                return None, start, end
        words = "|".join([*_TEXTS, *_TEXTS.values()])
        before, before_text, between, *_, after = re.split(words, text)
        numbered = self.turn("", "", dict.fromkeys(_TEXTS, _NUMBER))
        before_other = numbered.partition(keys[0])[2].partition(str(_NUMBER))[0]
        after_value = marks.common_start(between, after)
        between = between.removeprefix(after_value)
        before_key = marks.common_end(before, between)
        quote = after_value if before_text == before_other + after_value else ""
        layout = Arguments(
            before_key,
            before_text.removesuffix(quote),
            before_other,
            after_value.removeprefix(quote),
            between.removesuffix(before_key),
            quote,
            keys != list(_TEXTS),
        )
        return layout, len(before) - len(before_key), len(text) - len(after) + len(after_value)

    def _ending(self, text: str) -> tuple[str, str]:
        """The marks after the last call, and the turn's end token if it is not a usual one."""
        usual = self.turn(ANSWER).partition(ANSWER)[2].strip()
        if (own := self.until_the_end(text)) != text or text.rstrip().endswith(usual):
            return own.rstrip().removesuffix(usual if own == text else "").rstrip(), ""
        token = "".join(self._marks.words(text)[-1:])
        token = token if token in self._marks.control_tokens else ""
        return text.rstrip().removesuffix(token).rstrip(), token

    def _generalised(self, mark: str) -> str:
        mark = re.sub("|".join(NAMES), NAME, re.sub("|".join(_IDS), ID, mark))
        return "".join(INDEX if x.isdigit() else x for x in self._marks.atoms(mark))


def _turn(answer: str, reasoning: str = "", *arguments: Any) -> dict[str, Any]:
    calls = [call_entry(_IDS[i], NAMES[i], x) for i, x in enumerate(arguments)]
    given = {"reasoning_content": reasoning or None, "tool_calls": calls or None}
    return {"role": "assistant", "content": answer, **given}


def _keys_of(text: str) -> tuple[str, str] | None:
    """If the call is one JSON object."""
    with contextlib.suppress(ValueError):
        start = text.rindex("{", 0, text.index(NAMES[0]))
        fields = json.JSONDecoder().raw_decode(text, start)[0]
        keys, values = list(fields), list(fields.values())
        return keys[values.index(NAMES[0])], keys[values.index(_TEXTS)]
    return None
