"""Starts a server of OpenAI's API on loopback, and talks to it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid

    @contextlib.contextmanager
    def request(self, path: str, body: object = None) -> Iterator:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(
                "POST" if data else "GET", path, data, {"Content-Type": "application/json"}
            )
            with connection.getresponse() as response:
                yield response

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError), self.request("/health") as response:
            return response.status == 200
        return False

    def chat(
        self, messages: list[dict], new: int, **options: object
    ) -> tuple[float, float, str, int]:
        """The seconds to the first token and after it, the text, and its count of tokens."""
        body = {
            "messages": messages,
            "max_tokens": new,
            "temperature": 0,
            "ignore_eos": True,
            **options,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start, first, text = time.perf_counter(), None, ""
        with self.request("/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    text += "".join(x["delta"].get("content") or "" for x in chunk["choices"])
                    first = first or (time.perf_counter() if text else None)
        return first - start, time.perf_counter() - first, text, chunk["usage"]["completion_tokens"]

    def metrics(self) -> dict[str, float]:
        with self.request("/metrics") as response:
            pairs = re.findall(r"^flambeau_(\w+) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in pairs}

    def megabytes(self) -> float:
        return (
            int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])
            / 1e3
        )


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process.pid)
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
