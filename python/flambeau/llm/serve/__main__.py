"""Serves a language model by OpenAI's API.

example: python -m flambeau.llm.serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import signal
import socket
import sys
from typing import Any

from flambeau._errors import InputError
from flambeau.llm._command import exit_status, open_model, parser_for
from flambeau.llm.serve import _connections, create_app
from flambeau.llm.serve._settings import Settings, Timeouts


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
    for field in dataclasses.fields(Settings) + dataclasses.fields(Timeouts):
        _add_flag(parser, field)
    given = parser.parse_args()
    given.allow_host.append(given.host)
    # Report a wrong setting or a port in use before the model is compiled.
    settings, timeouts = _from_flags(Settings, given), _from_flags(Timeouts, given)
    with _bound(given.host, given.port) as listener:
        name = given.name or given.model
        app = create_app(open_model(given), name, api_key=given.api_key, **vars(settings))
        # uvicorn lets replies finish and then raises the signal again, which is no failure.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen()
        host = f"[{given.host}]" if listener.family == socket.AF_INET6 else given.host
        print(
            f"Serving at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True
        )
        _connections.run(app, listener, timeouts)


def _add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    flag, meaning = f"--{field.name.replace('_', '-')}", field.metadata["meaning"]
    if isinstance(field.default, bool):
        parser.add_argument(flag, action="store_true", help=meaning)
    elif isinstance(field.default, tuple):
        parser.add_argument(
            flag, action="append", default=[], help=f"{meaning}; it may be repeated"
        )
    else:
        default = field.default
        parser.add_argument(
            flag, type=type(default), default=default, help=f"{meaning} ({default})"
        )


def _from_flags(kind: Any, given: argparse.Namespace) -> Any:
    return kind(**{field.name: getattr(given, field.name) for field in dataclasses.fields(kind)})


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
