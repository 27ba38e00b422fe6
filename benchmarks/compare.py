"""Times Flambeau and its peers in turns, checks their answers, and writes a table and a chart."""

import argparse
from functools import partial
from pathlib import Path

import torch
from engines import ENGINES, Call
from models import HELD_OUT, MODELS
from race import race
from report import Result, write_report
from tables import quieten
from torch.utils._pytree import tree_leaves

TOLERANCE = 1e-4  # Of each output's largest magnitude.


def checked(model: str, engine: str, threads: int) -> tuple[Call, None]:
    module, inputs = (MODELS | HELD_OUT)[model]()
    expected = tree_leaves(module.eval()(*inputs))
    call = ENGINES[engine](module, inputs, threads)
    for ours, theirs in zip(tree_leaves(call()), expected, strict=True):
        if not (torch.as_tensor(ours) - theirs).abs().max() <= TOLERANCE * theirs.abs().max():
            raise SystemExit(f"{engine} gives a wrong answer for {model}")
    return call, None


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
        builds = {engine: partial(checked, model, engine, options.threads) for engine in engines}
        results.append(Result(model, race(builds, options.threads, options.rounds)[0]))
        print(*results[-1].row(engines), flush=True)
    write_report(options.output, results, engines, options.threads)


if __name__ == "__main__":
    main()
