"""Compiles pretrained models with `max_error`, checks the error on other inputs than the samples,
and races the result against int16."""

import time
from functools import partial

import flambeau
import torch
from engines import Call, Inputs
from quantised import ENGINES, MODELS, THREADS, measured, parse_options, passages, photographs
from race import race, speed_over
from tables import averages, quieten, table, write_page

MAX_ERROR, SAMPLES = 0.01, 4


def real_calls(module: torch.nn.Module, example: Inputs) -> list[Inputs]:
    """The first half are the samples. For images, the other half are of another photograph."""
    if example[0].is_floating_point():
        return [(x,) for x in photographs()]
    name, (batch, length) = module.model.name_or_path, example[0].shape
    return [passages(name, batch, length, first=i * batch) for i in range(2 * SAMPLES)]


def within_budget(model: str) -> tuple[Call, list[str]]:
    module, example = MODELS[model]()
    calls, start = real_calls(module, example), time.perf_counter()
    compiled = flambeau.compile(
        module, example, threads=THREADS, max_error=MAX_ERROR, samples=calls[:SAMPLES]
    )
    seconds = time.perf_counter() - start
    errors = [((compiled(*x) - (y := module(*x))).norm() / y.norm()).item() for x in calls]
    cells = [f"{max(errors[:SAMPLES]):.4f}", f"{max(errors[SAMPLES:]):.4f}", f"{seconds:.0f}"]
    return partial(compiled, *(x.numpy() for x in example)), cells


def main() -> None:
    options = parse_options(__doc__, 15, "budget")
    quieten()
    rows, speeds = [], []
    for model in options.models:
        builds = {
            "budget": partial(within_budget, model),
            "int16": partial(measured, model, ENGINES["int16"]),
        }
        turns, findings = race(builds, THREADS, options.rounds)
        speeds.append(speed_over(turns["budget"], turns["int16"]))
        rows.append([model, f"{speeds[-1]:.2f}x", *findings["budget"]])
        print(*rows[-1], sep=" | ", flush=True)
    head = ["Model", "Over int16", "Error on the samples", "On other inputs", "Seconds to compile"]
    method = f"`max_error={MAX_ERROR}`. Each error is the largest of {SAMPLES} calls."
    summary = f"The speed over `int16` is {averages(speeds)}."
    write_page(options.output, THREADS, [method, table([head, *rows]), summary])


if __name__ == "__main__":
    main()
