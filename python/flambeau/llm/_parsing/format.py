"""One model's format of replies: what its templates show, tested on their own renderings."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import regex

from flambeau._errors import FormatError, InputError
from flambeau.llm._parsing import probe
from flambeau.llm._parsing.calls import CallReader
from flambeau.llm._parsing.marks import Marks
from flambeau.llm._parsing.parser import Reader, ReplyParser, State, transitions_for
from flambeau.llm._parsing.response_template import ResponseTemplate
from flambeau.llm._parsing.syntax import Calls, Sections
from flambeau.llm._parsing.tools import Tools
from flambeau.llm._reply import Reply

if TYPE_CHECKING:
    from flambeau.llm._text import Text

_PROMPT_END = 32  # In tokens. No mark is longer.


class ReplyFormat:
    def __init__(self, text: Text, end_tokens: list[int]) -> None:
        self._text, self._usual_ends = text, end_tokens
        self.marks = Marks({name: token for token, name in text.control_ids.items()})
        ends = [name for token in end_tokens if (name := text.tokenizer.id_to_token(token))]
        trial = probe.Probe(text.render, self.marks, ends, text.reads_variable("tools"))
        self.sections = trial.sections(text.literals)
        self.calls: Calls | None = None
        self._stated: ResponseTemplate | None = None
        self._compile()
        if not self._reads_sections(trial):
            self.sections = Sections()
        with contextlib.suppress(ValueError):  # The template has put the words in another order.
            self.calls = trial.calls(self.sections)
            self._compile()
        if self.calls and not self._reads_calls(trial):
            self.calls = None
        try:
            if text.response_template:
                self._stated = ResponseTemplate(text.response_template)
            self._compile()
        except (AttributeError, KeyError, TypeError, regex.error) as error:
            raise FormatError(f"cannot read the tokenizer's response_template: {error}") from None
        if self._stated:  # A grammar needs plain marks, of which the chat template shows more.
            self.calls = self._stated.call_syntax() or self.calls
            if not self.sections.before_reasoning:
                self.sections = dataclasses.replace(self._stated.section_marks(), after_answer="")

    def _compile(self) -> None:
        patterns = Sections(*map(self.marks.pattern, vars(self.sections).values()))
        if self.calls and self.calls.has_headers:  # Any other section is a part of the answer.
            opener, _, closer = map(regex.escape, self.marks.words(self.sections.before_answer))
            patterns = dataclasses.replace(
                patterns, before_answer=rf"{opener}\w+.{{0,40}}?{closer}"
            )
        sections = [patterns]
        self._readers: list[Reader] = [CallReader(self.calls, self.marks)] if self.calls else []
        if self._stated:
            sections.insert(0, self._stated.section_patterns())
            self._readers[:0] = [self._stated] if self._stated.opening else []
        self._transitions = [transitions_for(sections, x) for x in ([], self._readers)]
        self._openings = [regex.compile(x.before_reasoning) for x in sections if x.before_reasoning]
        written = "".join(x.pattern for each in self._transitions[1].values() for x, _ in each)
        written = (written + repr(self.calls) + str(self._text.response_template)).replace("\\", "")
        self.tokens = {
            token for name, token in self.marks.control_tokens.items() if name in written
        }
        """The control tokens in the marks."""

    def _parsed(self, text: str, trial: probe.Probe) -> Reply:
        reply, tools = Reply(), Tools(probe.TOOLS, None, True)
        parser = self.parser(tools, is_reasoning=False, continues=False)
        for atom in self.marks.atoms(text := trial.until_the_end(text)):
            parser.note(atom, self.marks.control_tokens.get(atom))
        parser.feed(text, reply, "stop")
        return reply

    def _reads_sections(self, trial: probe.Probe) -> bool:
        reply = self._parsed(trial.turn(probe.ANSWER, probe.REASONING), trial)
        is_answer = reply.text.lstrip().startswith(probe.ANSWER)
        return is_answer and reply.reasoning in ("", probe.REASONING) and self._fits(trial)

    def _fits(self, trial: probe.Probe) -> bool:
        """Whether a prompt ends as the turns in a history begin."""
        return not self._parsed(trial.prompt, trial).text.strip()

    def _reads_calls(self, trial: probe.Probe) -> bool:
        count = 1 if self.calls and self.calls.between is None else 2
        arguments = [probe.SAMPLE, {}][:count]
        reply = self._parsed(trial.turn("", "", *arguments), trial)
        calls = [(x.name, x.arguments) for x in reply.tool_calls]
        return calls == list(zip(probe.NAMES, arguments, strict=False)) and self._fits(trial)

    @property
    def end_tokens(self) -> list[int]:
        """Those that end a turn of calls, beside the usual ones."""
        name = self.calls.end_token if self.calls else ""
        return [self.marks.control_tokens[name]] if name else []

    def require_calls(self, is_free: bool) -> None:
        if not self._readers:
            raise InputError(
                "the model's tool calls cannot be read: neither its chat template nor a "
                "response_template shows them in a form that is understood"
            )
        if not (is_free or self.calls):
            raise InputError(
                "the model's tool calls can be read but not constrained; leave out tool_choice, "
                "parallel_tool_calls, strict and any schema for the answer"
            )

    def opens_reasoning(self, prompt: list[int], continues: bool) -> bool:
        """Whether the prompt leaves the model in the middle of its reasoning."""
        turn = max((i for i, token in enumerate(prompt) if token in self._usual_ends), default=0)
        end = self._text.detokeniser.verbatim(prompt[turn:] if continues else prompt[-_PROMPT_END:])
        starts = [x.end() for pattern in self._openings for x in pattern.finditer(end)]
        rest = end[max(starts) :] if starts else None
        if rest is None or not continues:
            return rest is not None and not rest.strip()
        closings: Any = self._transitions[0][State.REASONING]
        return not any(pattern.search(rest) for pattern, _ in closings)

    def parser(self, tools: Tools, is_reasoning: bool, continues: bool) -> ReplyParser:
        transitions = self._transitions[bool(tools.schemas)]
        state = State.REASONING if is_reasoning else State.START
        return ReplyParser(transitions, self._readers, tools, self._text, state, continues)
