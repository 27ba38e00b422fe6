"""Serves a language model by OpenAI's API.

example: python -m flambeau.llm.serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
"""

from __future__ import annotations

import os
import signal
import socket
import sys

import uvicorn

from flambeau._errors import InputError
from flambeau.llm._command import exit_status, open_model, parser_for
from flambeau.llm.serve import create_app
from flambeau.llm.serve._service import Limits

_LIMITS = {
    "max_batch": "the replies that run together",
    "max_queue": "the replies that may wait beyond those; more get 429",
    "max_body_bytes": "a larger request gets 413",
}


def main() -> None:
    parser = parser_for("flambeau.llm.serve", __doc__)
    parser.add_argument("--host", default="127.0.0.1", help="by default, loopback alone")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("FLAMBEAU_API_KEY"),
        help="by default $FLAMBEAU_API_KEY, which other users of the machine cannot see",
    )
    parser.add_argument("--name", help="what clients call the model; by default, as it is given")
    for name, meaning in _LIMITS.items():
        default = getattr(Limits, name)
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=int, default=default, help=f"{meaning} ({default})"
        )
    given = parser.parse_args()
    limits = {name: getattr(given, name) for name in _LIMITS}
    Limits(**limits)  # A wrong one is told before the model is compiled, and so is a port in use.
    with _bound(given.host, given.port) as listener:
        app = create_app(
            open_model(given), given.name or given.model, api_key=given.api_key, **limits
        )
        # uvicorn lets replies finish and then raises the signal again, which is no failure.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen()
        host = f"[{given.host}]" if listener.family == socket.AF_INET6 else given.host
        print(
            f"Serving at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


if __name__ == "__main__":
    sys.exit(exit_status(main))
