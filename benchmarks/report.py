"""The tables and the chart of one run."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from matplotlib.figure import Figure
from race import speed_over
from tables import heading, table


@dataclass
class Result:
    model: str
    turns: dict[str, list[float]]
    """For each engine that gave the right answer, its seconds in each round."""

    def speedup(self) -> float:
        """Over the fastest peer."""
        peers = (times for engine, times in self.turns.items() if engine != "flambeau")
        ratios = (speed_over(self.turns["flambeau"], theirs) for theirs in peers)
        return min(ratios, default=float("nan"))

    def row(self, engines: list[str]) -> list[str]:
        times = [
            f"{median(self.turns[e]) * 1e3:.3g}" if e in self.turns else "fails" for e in engines
        ]
        return [self.model, *times, f"{self.speedup():.2f}x"]


def write_report(path: Path, results: list[Result], engines: list[str], threads: int) -> None:
    """The chart goes beside the table."""
    head = ["Model", *(f"{engine}, ms" for engine in engines), "Against the fastest peer"]
    chart = path.with_suffix(".png")
    ratios = [result.speedup() for result in results]
    parts = [
        heading(threads),
        table([head, *(result.row(engines) for result in results)]),
        f"The geometric mean is {geometric_mean(ratios):.2f}x, and the least {min(ratios):.2f}x.",
        f"![Flambeau's speed over the fastest peer, for each model]({chart.name})",
    ]
    path.write_text("\n\n".join(parts) + "\n")

    figure = Figure(figsize=(7, 0.3 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([r.model for r in results], ratios, color="#d9622b")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Flambeau's speed over the fastest peer")
    figure.savefig(chart)
