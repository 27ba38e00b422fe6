"""Times Flambeau and its peers in turns, checks their answers, and writes a table and a chart."""

import argparse
import itertools
import multiprocessing
import os
import signal
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from engines import ENGINES
from models import HELD_OUT, MODELS
from report import Result, write_report
from tables import quieten
from torch.utils._pytree import tree_leaves

TURN_SECONDS = 0.1
TOLERANCE = 1e-4  # Of each output's largest magnitude.


@torch.no_grad()
def serve(model: str, engine: str, threads: int, pipe: Connection) -> None:
    """Builds and checks one engine, and then answers each request with the time of one turn."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    module, inputs = (MODELS | HELD_OUT)[model]()
    expected = tree_leaves(module.eval()(*inputs))
    call = ENGINES[engine](module, inputs, threads)
    for ours, theirs in zip(tree_leaves(call()), expected, strict=True):
        if not (torch.as_tensor(ours) - theirs).abs().max() <= TOLERANCE * theirs.abs().max():
            raise SystemExit(f"{engine} gives a wrong answer for {model}")
    while True:
        call()  # The pause left the caches cold.
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < TURN_SECONDS:
            call()
            marks.append(time.perf_counter())
        pipe.send(statistics.median(b - a for a, b in itertools.pairwise(marks)))
        pipe.recv()


class Runner:
    """An engine in a process that is stopped between turns, so that its threads cannot spin."""

    def __init__(self, model: str, engine: str, threads: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=serve, args=(model, engine, threads, theirs)
        )
        self.process.start()
        theirs.close()
        self.finish_turn()

    def finish_turn(self) -> float:
        seconds = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return seconds

    def turn(self) -> float:
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(None)
        return self.finish_turn()


def race(model: str, engines: list[str], threads: int, rounds: int) -> Result:
    runners = {}
    try:
        for engine in engines:
            try:
                runners[engine] = Runner(model, engine, threads)
            except EOFError:
                print(f"{engine} failed on {model}")
        turns: dict[str, list[float]] = {engine: [] for engine in runners}
        for number in range(rounds):
            for engine in sorted(runners, reverse=number % 2 == 1):
                turns[engine].append(runners[engine].turn())
        return Result(model, turns)
    finally:
        for process in multiprocessing.active_children():
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers = [engine for engine in ENGINES if engine != "flambeau"]
    parser.add_argument("--models", nargs="+", choices=MODELS | HELD_OUT, default=list(MODELS))
    parser.add_argument("--held-out", dest="models", action="store_const", const=list(HELD_OUT))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("docs/results/speed.md"))
    options = parser.parse_args()
    quieten()
    engines, results = ["flambeau", *options.peers], []
    for model in options.models:
        results.append(race(model, engines, options.threads, options.rounds))
        print(*results[-1].row(engines), flush=True)
    write_report(options.output, results, engines, options.threads)


if __name__ == "__main__":
    main()
