"""Serves models for chat, embeddings, reranking and speech, by OpenAI's API, on one port.

Example:
  flambeau serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2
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
from flambeau.llm._command import open_model, parser_for, run
from flambeau.llm._extras import needing
from flambeau.llm.serve import create_app
from flambeau.llm.serve._settings import Settings, Timeouts

with needing("serve"):
    from flambeau.llm.serve import _connections


def main() -> None:
    parser = parser_for("serve", __doc__, models="+")
    parser.add_argument("--host", default="127.0.0.1", help="by default, loopback alone")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("FLAMBEAU_API_KEY"),
        help="by default $FLAMBEAU_API_KEY, which other users of the machine cannot see",
    )
    parser.add_argument(
        "--name", action="append", help="what clients call each model in turn; by default, as given"
    )
    for field in dataclasses.fields(Settings) + dataclasses.fields(Timeouts):
        _add_flag(parser, field)
    given = parser.parse_intermixed_args()
    names = given.name or given.model
    if len(names) != len(given.model) or len(set(names)) != len(names):
        parser.error("each model needs a name of its own: give --name once for each, or not at all")
    given.allow_host.append(given.host)
    # Report a wrong setting or a port in use before the model is compiled.
    settings, timeouts = _from_flags(Settings, given), _from_flags(Timeouts, given)
    with _bound(given.host, given.port) as listener:
        models = {name: open_model(x, given) for name, x in zip(names, given.model, strict=True)}
        app = create_app(models, api_key=given.api_key, **vars(settings))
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
        meaning = meaning if default is None else f"{meaning} ({default})"
        parser.add_argument(flag, type=type(default or 0), default=default, help=meaning)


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
    sys.exit(run("serve"))
