"""Races each use of AMX against float32, OpenVINO at its defaults, and the peers' int8."""

from functools import partial
from statistics import geometric_mean, median
from typing import Any

from engines import with_flambeau, with_openvino
from quantised import PEERS, THREADS, parse_options, raced
from race import speed_over
from tables import quieten, table, write_page

ENGINES: dict[str, Any] = {
    "float32": with_flambeau,
    "high": partial(with_flambeau, precision="high"),
    "medium": partial(with_flambeau, precision="medium"),
    "OpenVINO": partial(with_openvino, bfloat16=True),
    "w8a8": partial(with_flambeau, quantize="w8a8"),
    **PEERS,
}
RIVALS = {
    "`high` over float32": ("high", ["float32"]),
    "`medium` over OpenVINO": ("medium", ["OpenVINO"]),
    "`w8a8` over the faster int8": ("w8a8", list(PEERS)),
}


def main() -> None:
    options = parse_options(__doc__, 31, "amx")
    quieten()
    times, ratios = [], {}
    for model in options.models:
        result = raced(model, ENGINES, options.rounds)
        turns, errors = result.turns, result.errors
        times.append([model, *(f"{median(turns[e]) * 1e3:.3g}, {errors[e]:.1e}" for e in ENGINES)])
        ratios[model] = [
            min(speed_over(turns[ours], turns[rival]) for rival in rivals)
            for ours, rivals in RIVALS.values()
        ]
        print(*times[-1], *(f"{ratio:.2f}x" for ratio in ratios[model]), sep=" | ", flush=True)
    columns = list(zip(*ratios.values(), strict=True))
    ratios["Geometric mean"] = list(map(geometric_mean, columns))
    ratios["Median"] = list(map(median, columns))
    rows = ([name, *(f"{ratio:.2f}x" for ratio in row)] for name, row in ratios.items())
    parts = [
        table([["Model", *RIVALS], *rows]),
        "Each cell below has the milliseconds of a call, and the relative error.",
        table([["Model", *ENGINES], *times]),
    ]
    write_page(options.output, THREADS, parts)


if __name__ == "__main__":
    main()
