"""Times Flambeau and its peers in turns, checks their answers, and writes a table and a chart."""

from collections.abc import Callable
from functools import partial

import torch
from engines import DEFAULTS, ENGINES, Call
from models import HELD_OUT, MODELS
from race import race
from report import AT_DEFAULTS, Result, write_report
from tables import parser_for, quieten
from torch.utils._pytree import tree_leaves


def measured(model: str, engine: Callable[..., Call], threads: int) -> tuple[Call, float]:
    """Also gives the largest error, as a share of its output's largest magnitude."""
    module, inputs = (MODELS | HELD_OUT)[model]()
    expected = tree_leaves(module.eval()(*inputs))
    call = engine(module, inputs, threads)
    pairs = zip(tree_leaves(call()), expected, strict=True)
    errors = [(torch.as_tensor(x) - y).abs().max() / y.abs().max() for x, y in pairs]
    return call, float(torch.stack(errors).max())


def main() -> None:
    parser = parser_for(__doc__, "speed")
    peers = [engine for engine in ENGINES if engine != "flambeau"]
    parser.add_argument("--models", nargs="+", choices=MODELS | HELD_OUT, default=list(MODELS))
    parser.add_argument("--held-out", dest="models", action="store_const", const=list(HELD_OUT))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    quieten()
    engines = {name: ENGINES[name] for name in ("flambeau", *options.peers)}
    engines |= {name + AT_DEFAULTS: DEFAULTS[name] for name in options.peers}
    results = []
    for model in options.models:
        builds = {name: partial(measured, model, x, options.threads) for name, x in engines.items()}
        results.append(Result(model, *race(builds, options.threads, options.rounds)))
        print(*results[-1].row(options.peers), flush=True)
    write_report(options.output, results, options.peers, options.threads)


if __name__ == "__main__":
    main()
