"""Embeds texts of mixed lengths beside ONNX Runtime and sentence-transformers, and then through the
server beside llama-server. All servers listen on loopback alone."""

import contextlib
import functools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from statistics import median

import flambeau
import huggingface_hub
import llama_cpp
import numpy as np
import onnxruntime
import sentence_transformers
import tokenizers
from engines import Call
from llm import TEXT, THREADS
from race import race, speed_over
from servers import Server, serving
from tables import parser_for, quieten, table, write_page

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COUNT, CLIENTS, BATCHES = 256, 16, (1, 4, 8, 16, 32)


@functools.cache
def texts() -> list[str]:
    """From 4 to 128 words, evenly on a logarithmic scale."""
    words, draw = TEXT.read_text().split(), random.Random(0)
    starts = draw.sample(range(len(words) - 128), COUNT)
    return [" ".join(words[x : x + round(2 ** draw.uniform(2, 7))]) for x in starts]


def with_result(call: Call) -> tuple[Call, np.ndarray]:
    return call, call()


def ours() -> tuple[Call, np.ndarray]:
    return with_result(
        functools.partial(flambeau.llm.compile(MODEL, threads=THREADS).embed, texts())
    )


def sentence_transformer() -> tuple[Call, np.ndarray]:
    model = sentence_transformers.SentenceTransformer(MODEL, device="cpu")
    return with_result(functools.partial(model.encode, texts()))


def onnx_runtime(batch: int) -> tuple[Call, np.ndarray]:
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(huggingface_hub.hf_hub_download(ONNX, "onnx/model.onnx"), opt_level=0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(fused.model.SerializeToString(), options)
    tokenizer = tokenizers.Tokenizer.from_pretrained(MODEL)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed() -> np.ndarray:
        encoded = [x.ids for x in tokenizer.encode_batch_fast(texts())]
        order, vectors = np.argsort([len(x) for x in encoded]), np.zeros((COUNT, 384), np.float32)
        for some in np.split(order, COUNT // batch):
            ids = np.zeros((batch, len(encoded[some[-1]])), np.int64)
            for row, i in zip(ids, some, strict=True):
                row[: len(encoded[i])] = encoded[i]
            feeds = {"input_ids": ids, "attention_mask": ids.clip(max=1), "token_type_ids": ids * 0}
            vectors[some] = np.einsum(
                "btd,bt->bd", session.run(None, feeds)[0], (ids > 0).astype("f")
            )
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return with_result(embed)


def seconds_through(server: Server) -> float:
    """Each client sends one text at a time."""
    left = iter(texts())

    def client(_: int) -> None:
        with contextlib.closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            for text in left:
                body = json.dumps({"input": text, "encoding_format": "base64"}).encode()
                connection.request(
                    "POST", "/v1/embeddings", body, {"Content-Type": "application/json"}
                )
                assert json.load(connection.getresponse())["data"]

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return time.perf_counter() - start


def through_servers(rounds: int) -> dict[str, list[float]]:
    folder = llama_cpp.HOME / "MiniLM"
    sentence_transformers.SentenceTransformer(MODEL).save(str(folder))
    peer = llama_cpp.Peer(folder, "F32", THREADS).server(CLIENTS)
    direct, _ = ours()
    with (
        serving("flambeau", "serve", MODEL, "--threads", THREADS) as own,
        serving(*peer, "--embeddings") as theirs,
    ):
        turns = {"own": [], "theirs": [], "direct": []}
        for _ in range(rounds + 1):
            turns["own"].append(seconds_through(own))
            turns["theirs"].append(seconds_through(theirs))
            start = time.perf_counter()
            direct()
            turns["direct"].append(time.perf_counter() - start)
    return {name: x[1:] for name, x in turns.items()}


def main() -> None:
    parser = parser_for(__doc__, "embeddings")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    quieten()
    llama_cpp.build()
    builds = {
        f"ONNX Runtime, sorted batches of {n}": functools.partial(onnx_runtime, n) for n in BATCHES
    }
    builds = {"Flambeau": ours, **builds, "sentence-transformers": sentence_transformer}
    turns, vectors = race(builds, THREADS, options.rounds)
    assert all(np.abs(x - vectors["Flambeau"]).max() < 1e-4 for x in vectors.values())

    def row(name: str, seconds: list[float], ours: list[float]) -> list[str]:
        return [name, f"{COUNT / median(seconds):.0f}", f"{speed_over(ours, seconds):.2f}x"]

    rows = [["Engine", "Texts/s", "Flambeau's speed over it"]]
    rows += [row(name, x, turns["Flambeau"]) for name, x in turns.items()]
    served = through_servers(options.rounds)
    rows += [row(f"llama-server, {CLIENTS} clients", served["theirs"], served["own"])]
    rate, share = COUNT / median(served["own"]), speed_over(served["own"], served["direct"])
    text = (
        f"MiniLM in float32 embeds {COUNT} texts of 4 to 128 words, tokenising included. Through "
        f"Flambeau's server, {CLIENTS} clients of one text each get {rate:.0f} texts a second, or "
        f"{share:.0%} of the rate of `embed`. The last row is against that. The clients share the "
        "server's cores."
    )
    write_page(options.output, THREADS, [table(rows), text])


if __name__ == "__main__":
    main()
