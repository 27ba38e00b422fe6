"""Times engines in turns, each in a process of its own."""

import itertools
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from engines import Call

TURN_SECONDS = 0.1

# Gives a call to time, and anything that it found out about it.
Build = Callable[[], tuple[Call, Any]]


@torch.no_grad()
def serve(build: Build, threads: int, pipe: Connection) -> None:
    """Builds one engine, and then answers each request with the time of one turn."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    call, findings = build()
    pipe.send(findings)
    while True:
        pipe.recv()
        call()  # The pause left the caches cold.
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < TURN_SECONDS:
            call()
            marks.append(time.perf_counter())
        pipe.send(statistics.median(b - a for a, b in itertools.pairwise(marks)))


class Runner:
    """An engine in a process that is stopped between turns, so that its threads cannot spin."""

    def __init__(self, build: Build, threads: int) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=serve, args=(build, threads, theirs)
        )
        self.process.start()
        theirs.close()
        self.findings = self.answer()

    def answer(self) -> Any:
        answer = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer

    def turn(self) -> float:
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(None)
        return self.answer()


def race(
    builds: dict[str, Build], threads: int, rounds: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """For each engine that could be built, its seconds in each round, and its findings."""
    runners = {}
    try:
        for engine, build in builds.items():
            try:
                runners[engine] = Runner(build, threads)
            except EOFError:
                print(f"{engine} failed")
        turns: dict[str, list[float]] = {engine: [] for engine in runners}
        for number in range(rounds):
            for engine in sorted(runners, reverse=number % 2 == 1):
                turns[engine].append(runners[engine].turn())
        return turns, {engine: runner.findings for engine, runner in runners.items()}
    finally:
        for process in multiprocessing.active_children():
            process.kill()


def speed_over(ours: list[float], theirs: list[float]) -> float:
    """Ratios are taken round by round, since machines drift."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
