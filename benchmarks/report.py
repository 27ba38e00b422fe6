"""The tables and the chart of one run."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from race import speed_over
from tables import averages, table, write_page

AT_DEFAULTS = ", default"
TOLERANCE = 1e-4


@dataclass
class Result:
    model: str
    turns: dict[str, list[float]]
    """For each engine that runs the model, its seconds in each round."""
    errors: dict[str, float]

    def __post_init__(self) -> None:
        if not self.is_right("flambeau"):
            raise SystemExit(f"Flambeau gives no right answer for {self.model}")

    def is_right(self, engine: str) -> bool:
        return engine in self.errors and self.errors[engine] <= TOLERANCE

    def speedup(self, peers: list[str]) -> float:
        """Over the fastest of them that gives the right answer."""
        rivals = (self.turns[peer] for peer in peers if self.is_right(peer))
        return min((speed_over(self.turns["flambeau"], x) for x in rivals), default=float("nan"))

    def cell(self, engine: str) -> str:
        if engine not in self.turns:
            return "fails"
        error = "" if self.is_right(engine) else f", with an error of {self.errors[engine]:.0e}"
        return f"{median(self.turns[engine]) * 1e3:.3g}{error}"

    def row(self, peers: list[str]) -> list[str]:
        return [self.model, *map(self.cell, ["flambeau", *peers]), f"{self.speedup(peers):.2f}x"]


def section(results: list[Result], peers: list[str]) -> list[str]:
    names = (f"{engine.removesuffix(AT_DEFAULTS)}, ms" for engine in ("flambeau", *peers))
    ratios = [result.speedup(peers) for result in results]
    return [
        table([["Model", *names, "Over the fastest peer"], *(x.row(peers) for x in results)]),
        f"That is {averages(ratios)}. The least is {min(ratios):.2f}x.",
    ]


def write_report(path: Path, results: list[Result], peers: list[str], threads: int) -> None:
    """The chart goes beside the page."""
    chart = path.with_suffix(".png")
    parts = [
        "## The peers at their best",
        *section(results, peers),
        f"![Flambeau's speed over the fastest peer, for each model]({chart.name})",
        "## The peers at their defaults",
        f"An engine whose error is over {TOLERANCE:.0e} does not count as the fastest.",
        *section(results, [peer + AT_DEFAULTS for peer in peers]),
    ]
    write_page(path, threads, parts)

    ratios = [result.speedup(peers) for result in results]
    figure = Figure(figsize=(7, 0.3 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([r.model for r in results], ratios, color="#d9622b")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Flambeau's speed over the fastest peer")
    figure.savefig(chart)
