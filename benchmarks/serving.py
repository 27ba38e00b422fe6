"""Runs SmolLM2 at int8 through the server: many clients beside llama-server, later turns of a chat,
and speculation. All servers listen on loopback alone."""

import contextlib
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import flambeau
import llama_cpp
from llm import MODEL, TEXT, THREADS
from servers import Server, serving
from tables import parser_for, quieten, table, write_page

CLIENTS, NEW, TURN_TOKENS = 8, 128, 300
WORDS = TEXT.read_text().split()
TOPICS = "a lighthouse", "the sea", "bread", "a long journey", "winter", "chess", "bees", "rain"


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


def main() -> None:
    parser = parser_for(__doc__, "serving")
    parser.add_argument("--rounds", type=int, default=5)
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
    write_page(options.output, THREADS, [table(rows)])


if __name__ == "__main__":
    main()
