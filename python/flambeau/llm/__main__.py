"""Streams a language model's reply. With no prompt, it chats until the input ends.

example: python -m flambeau.llm HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from flambeau._errors import InputError
from flambeau.llm._command import exit_status, open_model, parser_for
from flambeau.llm._llm import LLM

_OPTIONS = "max_new_tokens", "temperature", "top_k", "top_p", "seed", "num_beams"
_LANGUAGES = "source_language", "target_language"


def main() -> None:
    parser = parser_for("flambeau.llm", __doc__)
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--save", metavar="FILE", help="write the .flam file, and do not chat")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256)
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
    llm = open_model(given)
    options = {} if (given.num_beams or 1) > 1 else dict(llm.engine.sampling)
    options |= {x: value for x in _OPTIONS + _LANGUAGES if (value := getattr(given, x)) is not None}
    is_chat = llm.has_chat_template and not given.raw
    if given.save:
        llm.save(given.save)
    if given.prompt is not None:
        _answer(llm, [_said("user", given.prompt)] if is_chat else given.prompt, options, [])
    elif not given.save:
        _chat(llm, is_chat, options)


def _said(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def _answer(llm: LLM, prompt: Any, options: dict[str, Any], pieces: list[str]) -> None:
    for piece in llm.stream(prompt, **options):
        pieces.append(piece)
        print(piece, end="", flush=True)
    print(flush=True)


def _chat(llm: LLM, is_chat: bool, options: dict[str, Any]) -> None:
    """Without a template, each line is a prompt of its own."""
    history: list[dict[str, str]] = []
    for line in filter(str.strip, _lines()):
        asked = [*history, _said("user", line)]
        pieces: list[str] = []
        try:
            _answer(llm, asked if is_chat else line, options, pieces)
        except KeyboardInterrupt:  # Ctrl-C ends only the reply.
            print()
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"flambeau: {error}", file=sys.stderr)
            continue
        history = [*asked, _said("assistant", "".join(pieces))]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - It gives input() editing and a history.
        print("Ctrl-C ends a reply, and Ctrl-D the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            yield line.removeprefix("\ufeff").removesuffix("\r")  # As Windows saves a file.


if __name__ == "__main__":
    sys.exit(exit_status(main))
