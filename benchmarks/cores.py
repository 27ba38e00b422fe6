"""Models the speed-up on many cores, and measures the throughput of many callers on these."""

import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import flambeau
import flambeau.llm
import torch
from figures import THREADS, seconds_of
from flambeau import _compiler
from models import MODELS
from tables import parser_for, quieten, table, write_page

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLERS = (2, 8, 32)
ROUNDS = 5


def save(name: str, path: Path) -> list[object]:
    module, inputs = MODELS[name]()
    flambeau.compile(module.eval(), inputs).save(path)
    return [x.numpy() for x in inputs]


def network_speed_ups(path: Path, cores: int) -> list[float]:
    """Over the sum of the same tasks, and over the call with one thread."""
    command = ["flambeau", "profile", path, "--cores", str(cores), "--seconds", "4"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(ratio) for ratio in re.findall(r"([\d.]+)x", report)[:2]]


def decoder_speed_ups(context: int, new: int, cores: int) -> list[float]:
    """The command line cannot make a cache, so this reaches the same model through internals."""

    def stepper(llm: flambeau.llm.LLM) -> Callable[[], None]:
        cache = llm.new_cache((context + new) // 16 + 1)
        sequence = cache.add()
        llm.forward(cache, {sequence: range(100, 101 + context)})
        cache.roll_back(sequence, 1)

        def step() -> None:
            llm.forward(cache, {sequence: range(100, 100 + new)})
            cache.roll_back(sequence, new)

        return step

    one, many = (flambeau.llm.compile(DECODER, threads=n) for n in (1, cores))
    alone, modelled = stepper(one), stepper(many)
    (decoder,) = many._idle_decoders
    ideal = _compiler.IdealCores(decoder.session)
    rounds = ROUNDS if new > 1 else 10 * ROUNDS
    whole, uncut = zip(
        *((seconds_of(modelled), seconds_of(alone)) for _ in range(rounds)), strict=True
    )
    rest = sum(whole) - ideal.seconds_in_launches
    serial, parallel = (rest + seconds for seconds in ideal.serial_and_parallel_seconds())
    return [serial / parallel, rounds * median(uncut) / parallel]


def throughput(model: flambeau.Model, inputs: list[object], callers: int, calls: int) -> float:
    """In calls a second. The callers draw on one supply of calls."""
    expected, supply, wrong = model(*inputs).tobytes(), iter(range(calls)), []

    def call() -> None:
        wrong.extend(n for n in supply if model(*inputs).tobytes() != expected)

    threads = [threading.Thread(target=call) for _ in range(callers)]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if wrong:
        raise SystemExit(f"{len(wrong)} calls gave other bits with {callers} callers")
    return calls / (time.perf_counter() - start)


def shares_of_best(path: Path, inputs: list[object]) -> list[float]:
    """The best is one caller on all threads, or a caller for each core with a thread each."""
    shared, single = flambeau.load(path, THREADS), flambeau.load(path, 1)
    calls = 2 * max(CALLERS)
    trials = [(shared, 1), (single, THREADS), *((shared, callers) for callers in CALLERS)]
    throughput(shared, inputs, max(CALLERS), calls)  # Gives every caller's session its memory.
    rounds = [[throughput(model, inputs, n, calls) for model, n in trials] for _ in range(ROUNDS)]
    best = max(0, 1, key=lambda i: median(rates[i] for rates in rounds))
    return [median(rates[i] / rates[best] for rates in rounds) for i in range(2, len(trials))]


@torch.no_grad()
def main() -> None:
    parser = parser_for(__doc__, "cores")
    parser.add_argument("--cores", type=int, default=16)
    options = parser.parse_args()
    quieten()
    speed_ups = {}
    shares = [["Measured throughput, of the best", *(f"{n} callers" for n in CALLERS)]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "m.flam")
        for name in ("resnet50", "bert_base"):
            inputs = save(name, path)
            speed_ups[name] = network_speed_ups(path, options.cores)
            shares.append([name, *(f"{share:.0%}" for share in shares_of_best(path, inputs))])
    speed_ups["SmolLM2-135M, a prompt of 512 tokens"] = decoder_speed_ups(0, 512, options.cores)
    speed_ups["SmolLM2-135M, a token after 2,000"] = decoder_speed_ups(2000, 1, options.cores)
    rows = [[f"Modelled speed-up on {options.cores} cores", "Over its tasks", "Over one thread"]]
    rows += [[name, *(f"{x:.1f}x" for x in ratios)] for name, ratios in speed_ups.items()]
    write_page(options.output, THREADS, [table(rows), table(shares)])


if __name__ == "__main__":
    main()
