"""Runs SmolLM2 at int8 through the server: many clients beside llama-server, later turns of a chat,
speculation, and memory over thousands of requests. All servers listen on loopback alone."""

import argparse
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import flambeau
import llama_cpp
from llm import MODEL, TEXT, THREADS
from tables import heading, quieten, table

CLIENTS, NEW, TURN_TOKENS = 8, 128, 300
WORDS = TEXT.read_text().split()
TOPICS = "a lighthouse", "the sea", "bread", "a long journey", "winter", "chess", "bees", "rain"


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


def ours(*flags: object) -> contextlib.AbstractContextManager[Server]:
    module = sys.executable, "-m", "flambeau.llm.serve"
    return serving(*module, MODEL, "--quantize", "int8", "--threads", THREADS, *flags)


def said(text: str, role: str = "user") -> dict:
    return {"role": role, "content": text}


def tokens_per_second(server: Server, clients: int) -> float:
    """Of whole requests, their prompts included. Without speculation, which the peer lacks here."""
    chats = [
        [said(f"Write story {random.randrange(10**6)}, about {topic}.")]
        for topic in TOPICS[:clients]
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        count = sum(pool.map(lambda chat: server.chat(chat, NEW, speculate=False)[3], chats))
    return count / (time.perf_counter() - start)


def clients(server: Server, peer: Server, rounds: int) -> list[list[str]]:
    turns = [
        [tokens_per_second(each, n) for n in (1, CLIENTS) for each in (server, peer)]
        for _ in range(rounds + 1)
    ][1:]

    def row(name: str, a: int, b: int) -> list[str]:
        figures = (f"{median(turn[i] for turn in turns):.0f} tokens/s" for i in (a, b))
        return [name, *figures, f"{median(turn[a] / turn[b] for turn in turns):.2f}x"]

    return [
        row("One client / llama-server's", 0, 1),
        row("Eight clients / llama-server's", 2, 3),
        row("Eight clients / one", 2, 0),
    ]


def later_turns(server: Server, llm: flambeau.llm.LLM, rounds: int) -> list[str]:
    def message() -> str:
        start = random.randrange(len(WORDS) - TURN_TOKENS)
        texts = (
            " ".join(WORDS[start : start + n]) for n in range(TURN_TOKENS // 2, TURN_TOKENS + 1)
        )
        return next(text for text in texts if len(llm.encode(text)) >= TURN_TOKENS)

    pairs = []
    for _ in range(rounds):
        chat, waits = [], []
        for _ in range(5):
            chat.append(said(message()))
            wait, _, reply, _ = server.chat(chat, 16)
            chat.append(said(reply, "assistant"))
            waits.append(wait)
        pairs.append((waits[4], waits[0]))
    figures = (f"{median(column) * 1e3:.0f} ms" for column in zip(*pairs, strict=True))
    return [
        "First token of the fifth turn / the first",
        *figures,
        f"{median(a / b for a, b in pairs):.2f}x",
    ]


def speculation(
    server: Server, name: str, chats: list[list[dict]], rounds: int, **options: object
) -> list[str]:
    pairs = []
    for turn, chat in enumerate(chats * rounds):
        order = (True, False) if turn % 2 else (False, True)
        runs = {on: server.chat(chat, NEW, speculate=on, **options) for on in order}
        assert runs[True][2] == runs[False][2]
        pairs.append([(runs[on][3] - 1) / runs[on][1] for on in (True, False)])
    figures = (f"{median(column):.0f} tokens/s" for column in zip(*pairs, strict=True))
    return [
        f"{name}, with / without speculation",
        *figures,
        f"{median(a / b for a, b in pairs):.2f}x",
    ]


def soak(server: Server, count: int) -> str:
    def call(seed: int) -> None:
        draw = random.Random(seed)
        start = draw.randrange(400) * 10
        body = {"prompt": " ".join(WORDS[start : start + draw.randrange(1, 30)]), "max_tokens": 4}
        leaves, is_bad = seed % 10 == 0, seed % 10 == 1
        if leaves:
            body |= {"stream": True, "max_tokens": 999}
        if is_bad:
            body |= draw.choice(
                [{"prompt": [10**6]}, {"top_p": 2}, {"n": "1"}, {"max_tokens": 10**6}]
            )
        with server.request("/v1/completions", body) as response:
            assert response.status == (400 if is_bad else 200)
            response.readline() if leaves else response.read()

    sizes = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for quarter in range(4):
            list(pool.map(call, range(quarter * count // 4, (quarter + 1) * count // 4)))
            sizes.append(f"{server.megabytes():.0f}")
    time.sleep(1)
    now = server.metrics()
    return (
        f"Over {count:,} requests from eight clients, a tenth cancelled and a tenth malformed, the "
        f"server's anonymous memory after each quarter was {', '.join(sizes)} MB. Of its cache's "
        f"{now['pages']:.0f} pages, {now['free_pages']:.0f} were then free and "
        f"{now['prefix_pages']:.0f} held prefixes."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("docs/results/serving.md"))
    options = parser.parse_args()
    quieten()
    random.seed(0)
    llama_cpp.build()
    llm, rounds = flambeau.llm.compile(MODEL, "int8"), options.rounds
    peer = llama_cpp.Peer(flambeau.llm._hub.find(MODEL, None).folder, "Q8_0", THREADS)
    rows = [["SmolLM2-135M at int8", "", "", "Ratio"]]
    with ours() as server:
        with serving(*peer.server(CLIENTS)) as theirs:
            rows += clients(server, theirs, rounds)
        rows.append(later_turns(server, llm, rounds))
        passage = " ".join(WORDS[50:200])
        copying = [
            said(f"Repeat this passage word for word.\n\n{passage}"),
            said(" ".join(WORDS[50:55]), "assistant"),
        ]
        continuing = {"chat_template_kwargs": {"continue_final_message": True}}
        rows.append(speculation(server, "Repeating a passage", [copying], rounds, **continuing))
        stories = [[said(f"Write a story about {topic}.")] for topic in TOPICS]
        rows.append(speculation(server, "Free prose", stories, 2, temperature=0.8, seed=1))
    print(table(rows), flush=True)
    with ours("--cache-gb", 0.05) as server:
        parts = [heading(THREADS), table(rows), soak(server, options.requests)]
    options.output.write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
