"""The README's chart: the speed-up of whole training steps, on a logarithmic scale, so that small gains show too."""

import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure.results import Result, Run
from benchmarks.report.table import TIMES

FRAMEWORKS = {("torch_training", "a step"): "PyTorch", ("jax", "training"): "JAX", ("paddle", "a step"): "Paddle"}
# By contender: its colour, and its entry in the legend.
SERIES = {"enable": ("#1f5fa8", "python -m convgrad, or enable()"), "backend": ("#e08a1e", 'backend="convgrad"')}
TICKS = 0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50
INK, FAINT_INK = "#222222", "#666666"

Row = tuple[str, dict[str, float]]  # a label, and the speed-up of each series that it has


def rows_of(run: Run) -> list[Row]:
    """By framework, and within one from the largest gain."""
    rows: list[Row] = []
    for key, framework in FRAMEWORKS.items():
        results = [result for result in run.results if (result.suite, result.group) == key and _speed_ups(result)]
        results.sort(key=lambda result: -max(_speed_ups(result).values()))
        rows += [(f"{framework}: {result.case}", _speed_ups(result)) for result in results]
    return rows


def _speed_ups(result: Result) -> dict[str, float]:
    return {name: ratio for name in SERIES if (ratio := result.speed_up(name, "stock"))}


def _draw_bars(axes: Axes, rows: list[Row]) -> None:
    """A bar starts at 1, so a loss points to the left."""
    height = 0.4
    for name, (colour, legend) in SERIES.items():
        places, ratios = [], []
        for place, (_, speed_ups) in enumerate(rows):
            if name in speed_ups:
                places.append(place + (list(speed_ups).index(name) - (len(speed_ups) - 1) / 2) * height)
                ratios.append(speed_ups[name])
        if ratios:
            bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, color=colour, label=legend)
            axes.bar_label(bars, [f"{ratio:.1f}{TIMES}" for ratio in ratios], padding=3, fontsize=8, color=INK)


def draw_chart(run: Run, path: Path) -> None:
    if not (rows := rows_of(run)):
        sys.exit("There is no chart, as no training step was raced against its stock framework.")
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    _draw_bars(axes, rows)
    ratios = [ratio for _, speed_ups in rows for ratio in speed_ups.values()]
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}{TIMES}" for tick in TICKS])
    axes.set_xlim(0.9 * min(1, *ratios), 1.3 * max(ratios))
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"{run.machine}, {run.threads} threads", fontsize=8.5, color=FAINT_INK)
    axes.minorticks_off()
    axes.tick_params(length=0, labelsize=9)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="upper right")
    figure.suptitle("Speed-up of a training step over the stock framework", fontweight="bold", color=INK)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
