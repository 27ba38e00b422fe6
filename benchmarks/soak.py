"""Gives the server a mixed load on loopback for a long time, and watches its memory.

Good clients must get every answer, while others leave, stall, stay silent or send invalid requests.
"""

import collections
import contextlib
import json
import random
import socket
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from servers import Server, serving
from tables import parser_for, write_page

PAUSE_SECONDS = 0.05  # Between one client's requests. It bounds the load.
ENDLESS = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}


def ask(server: Server, body: dict, status: int) -> None:
    with server.request("/v1/completions", body) as response:
        text = response.read()
        assert response.status == status, text


def good(server: Server, draw: random.Random) -> None:
    words = " ".join(str(draw.randrange(30)) for _ in range(draw.randrange(1, 40)))
    body = {"prompt": words, "max_tokens": 4, "stream": draw.random() < 0.5, "user": words[:2]}
    if draw.random() < 0.05:
        body |= {
            "response_format": {"type": "json_object", "schema": {"enum": [draw.randrange(9)]}}
        }
    ask(server, body, 200)


def invalid(server: Server, draw: random.Random) -> None:
    faults = [{"prompt": [10**6]}, {"top_p": 2}, {"n": "1"}, {"grammar": "x"}]
    large = [{"prompt": [None] * 300_000}, {"prompt": "a b " * 500_000}]
    ask(server, {"prompt": "a", **draw.choice(large if draw.random() < 0.02 else faults)}, 400)


def leaving(server: Server, _: random.Random) -> None:
    with server.request("/v1/completions", ENDLESS) as response:
        response.readline()


def slow_schema(server: Server, draw: random.Random) -> None:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(5000)}
    schema = {"$defs": {**links, "d5000": {"const": draw.randrange(9)}}, "$ref": "#/$defs/d0"}
    ask(server, {"prompt": "a", "response_format": {"type": "json_object", "schema": schema}}, 400)
    time.sleep(10)


def stalled(server: Server, draw: random.Random) -> None:
    """It sends nothing, half a request, or a whole one whose answer it never reads."""
    body = json.dumps({**ENDLESS, "n": 32, "logprobs": 20})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"{request}\r\n\r\n{body}".encode()[: draw.choice([0, -5, None])])
        time.sleep(40)


def main() -> None:
    parser = parser_for(__doc__, "soak")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache-gb", default="0.05")
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    command = sys.executable, "-m", "flambeau.llm.serve", options.model, "--threads", 1
    clients = [*[good] * 4, invalid, leaving, slow_schema, *[stalled] * 3]
    counts, ended = collections.Counter[str](), threading.Event()

    def repeat(seed: int) -> None:
        draw, client = random.Random(seed), clients[seed]
        while not ended.is_set():
            with (
                contextlib.suppress(ConnectionError)
                if client is stalled
                else contextlib.nullcontext()
            ):
                client(server, draw)
            counts[client.__name__.replace("_", " ")] += 1
            time.sleep(PAUSE_SECONDS)

    with (
        serving(*command, "--cache-gb", options.cache_gb) as server,
        ThreadPoolExecutor(len(clients)) as pool,
    ):
        runs, sizes = [pool.submit(repeat, seed) for seed in range(len(clients))], []
        try:
            for _ in range(5):
                wait(runs, 12 * options.minutes, FIRST_EXCEPTION)
                sizes.append(f"{server.megabytes():.1f}")
        finally:
            ended.set()
        for run in runs:
            run.result()
    report = (
        f"{options.minutes:g} minutes of {Path(options.model).name}. The requests were: "
        f"{', '.join(f'{count:,} {name}' for name, count in counts.most_common())}. Every good one "
        f"was answered. After each fifth of the time, the server's anonymous memory was "
        f"{', '.join(sizes)} MB."
    )
    write_page(options.output, 1, [report])


if __name__ == "__main__":
    main()
