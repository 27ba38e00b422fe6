"""Streams a language model's reply. With no prompt, it chats until the input ends.

Example:
  flambeau chat HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  flambeau chat chat.flam "Summarise this." < notes.txt
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from flambeau._errors import InputError
from flambeau.llm._command import open_model, parser_for, run
from flambeau.llm._llm import LLM
from flambeau.llm._reply import Reply, extend

_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "num_beams",
    "source_language",
    "target_language",
)
_RAW_TOKENS = 256  # A model that has no chat template may never stop.


def main() -> None:
    parser = parser_for("chat", __doc__)
    parser.add_argument("prompt", nargs="?", help="any piped input is added to it")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--save", metavar="FILE", help="write the .flam file; with no prompt, do nothing else"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        help=f"by default all that fit, or {_RAW_TOKENS} with no template",
    )
    parser.add_argument(
        "--temperature", type=float, help="0 is greedy; by default, as the checkpoint says"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--num-beams", type=int)
    parser.add_argument("--source-language", metavar="CODE", help="such as eng_Latn")
    parser.add_argument("--target-language", metavar="CODE")
    given = parser.parse_intermixed_args()
    llm = open_model(given.model, given)
    if given.save:
        llm.save(given.save)
    if given.prompt is not None:
        _Chat(llm, given).answer(
            "\n\n".join(filter(None, [given.prompt, _piped()])), sys.stderr.isatty()
        )
    elif not given.save:
        _Chat(llm, given).converse()


class _Chat:
    """The answer goes to standard output, and the reasoning and the speed to standard error."""

    def __init__(self, llm: LLM, given: Any) -> None:
        self._llm, self._most = llm, given.max_new_tokens
        self._options = {} if (given.num_beams or 1) > 1 else dict(llm.engine.sampling)
        self._options |= {x: value for x in _OPTIONS if (value := getattr(given, x)) is not None}
        self._has_template = llm.has_chat_template and not given.raw
        if given.system is not None and not self._has_template:
            raise InputError("--system needs a chat template")
        self._start = [{"role": "system", "content": given.system}] * (given.system is not None)
        self._history = self._start

    def converse(self) -> None:
        """Without a template, each line is a prompt of its own."""
        for line in filter(str.strip, _lines()):
            if line.strip() == "/clear":
                self._history = self._start
                continue
            try:
                self.answer(line, shows_speed=True)
            except KeyboardInterrupt:  # Ctrl-C ends only the reply.
                print()
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"flambeau: {error}", file=sys.stderr)

    def answer(self, text: str, shows_speed: bool) -> None:
        asked, reply, times = [*self._history, {"role": "user", "content": text}], Reply(), []
        if self._has_template:
            parts = self._llm.stream_chat(asked, self._most, **self._options)
        else:
            most = _RAW_TOKENS if self._most is None else self._most
            parts = self._llm.stream(text, most, logprobs=0, **self._options)
        try:
            for part in parts:
                times += [time.perf_counter()] * len(part.tokens)
                _remark(
                    part.reasoning,
                    end="\n" if reply.reasoning and part.text and not reply.text else "",
                )
                print(_printable(part.text, sys.stdout), end="", flush=True)
                extend(reply, part)
        finally:
            self._history = [*asked, reply.message] if reply.tokens else self._history
        print(flush=True)
        if shows_speed and times:
            rate = (len(times) - times.count(times[0])) / max(times[-1] - times[0], 1e-9)
            cut = ", cut short" if reply.finish_reason == "length" else ""
            _remark(f"[{len(times)} tokens, {rate:.1f} tokens/s{cut}]", end="\n")


def _printable(text: str, stream: TextIO) -> str:
    """A control character in a model's text could command the terminal."""
    return re.sub("[\0-\b\v-\x1f\x7f-\x9f]", " ", text) if stream.isatty() else text


def _remark(text: str, end: str) -> None:
    dimmed = (
        f"\033[2m{_printable(text, sys.stderr)}\033[0m" if text and sys.stderr.isatty() else text
    )
    print(dimmed, end=end, file=sys.stderr, flush=True)


def _piped() -> str:
    """Standard input, if that is a pipe or a file."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"the piped input is not UTF-8 text: {error}") from None


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - It gives input() editing and a history.
        print("Ctrl-C ends a reply, /clear starts a new chat, and Ctrl-D quits.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            yield line.removeprefix("\ufeff").removesuffix("\r")  # As Windows saves a file.


if __name__ == "__main__":
    sys.exit(run("chat"))
