"""Streams a language model's reply.

example: python -m flambeau.llm HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""

from __future__ import annotations

import argparse
import os
import sys

import flambeau
from flambeau import llm
from flambeau.llm._load import QUANTISATIONS


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m flambeau.llm", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--quantize", choices=QUANTISATIONS)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--threads", type=int)
    options = vars(parser.parse_args())
    name, text, is_raw, quantize, threads = map(
        options.pop, ("model", "prompt", "raw", "quantize", "threads")
    )
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        model = llm.compile(name, quantize, threads=threads)
        is_chat = model.has_chat_template and not is_raw
        for piece in model.stream(
            [{"role": "user", "content": text}] if is_chat else text, **options
        ):
            print(piece, end="", flush=True)
        print()
    except flambeau.Error as error:
        print(f"flambeau: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
