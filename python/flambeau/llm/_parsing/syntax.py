"""The marks of one model's replies."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sections:
    """A reply may have reasoning before its answer. An empty mark is one that the model lacks."""

    before_reasoning: str = ""
    after_reasoning: str = ""
    before_answer: str = ""
    after_answer: str = ""


@dataclass(frozen=True)
class Arguments:
    """Arguments that are not one JSON object. Each is written as:

    before_key KEY before_text VALUE after_value

    A value that is no string follows `before_other` instead.
    """

    before_key: str
    before_text: str
    before_other: str
    after_value: str
    separator: str
    quote: str
    """What is around a string. With none, only the schema tells a string from a number."""
    are_sorted: bool


@dataclass(frozen=True)
class Calls:
    """A reply's tool calls are written as:

    first NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* last
    """

    first: str
    after_name: str
    between: str | None
    """None if a reply has at most one call."""
    last: str
    arguments: Arguments | None = None
    """None for a JSON object."""
    keys: tuple[str, str] | None = None
    """If the whole call is a JSON object: the keys of its name and of its arguments."""
    end_token: str = ""
    """The token that ends a turn of calls, if that is not the usual one."""
    has_headers: bool = False
    """Whether each section opens with a header, as in `<|channel|>final<|message|>`. A call's name
    is then a field of its header, and the fields may come in any order."""

    @property
    def opening(self) -> str:
        """What comes before the first call."""
        return self.first[: self.first.rindex("{")] if self.keys else self.first

    @property
    def is_bare(self) -> bool:
        """Whether no mark opens the calls. Then only a reply's start can be a call."""
        return not self.opening.strip()
