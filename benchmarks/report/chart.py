"""The chart: the first operation layer by layer, and beside it the mean of every race."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure.results import ONE_THREAD, Row, Run
from benchmarks.report.table import TIMES
from benchmarks.report.tables import group_rows
from benchmarks.report.targets import TARGETS

LAYOUT_COLOURS = {"channels_first": "#1f5fa8", "channels_last": "#7db4e6"}
MEAN_COLOUR, INK, FAINT_INK = "#2a8a72", "#222222", "#666666"


def _style(axes: Axes, title: str, labels: list[str], ratios: list[float]) -> None:
    axes.set_title(title, loc="left", fontsize=11, color=INK)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xlim(0, 1.12 * max(1, *ratios))
    axes.xaxis.set_major_formatter(f"{{x:g}}{TIMES}")
    axes.set_xlabel("the peer's time over convgrad's; the dashed line is a tie", fontsize=9, color=FAINT_INK)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle="--")
    axes.tick_params(length=0, labelsize=9)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)


def _draw_layers(axes: Axes, rows: list[Row]) -> None:
    layers = list(dict.fromkeys(row.layer for row in rows))
    for offset, (layout, colour) in zip((-0.2, 0.2), LAYOUT_COLOURS.items(), strict=True):
        if shown := [row for row in rows if row.layout == layout]:
            places = [layers.index(row.layer) + offset for row in shown]
            bars = axes.barh(places, [row.ratio() or 0 for row in shown], 0.38, color=colour)
            bars.set_label(layout.replace("_", " "))
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7.5, color=FAINT_INK)
    suite = "float32" if rows[0].suite == "main" else rows[0].suite.replace("_", " ")
    _style(axes, f"{rows[0].operation} by layer, {suite}", layers, [row.ratio() or 0 for row in rows])
    axes.legend(frameon=False, fontsize=9, loc="upper right")


def _draw_means(axes: Axes, rows: list[Row]) -> None:
    means = {}
    for target in TARGETS:
        ratios = [ratio for row in target.select(rows) if (ratio := row.ratio(target.rival))]
        if ratios and target.rival != ONE_THREAD:
            means[target.label] = geometric_mean(ratios)
    bars = axes.barh(range(len(means)), list(means.values()), 0.6, color=MEAN_COLOUR)
    axes.bar_label(bars, fmt=f"%.1f{TIMES}", padding=3, fontsize=9, color=INK)
    _style(axes, "Geometric mean over layers and layouts", list(means), list(means.values()))


def draw_chart(run: Run, path: Path) -> bool:
    """Returns whether there was a race to draw."""
    raced = [row for row in run.rows if row.ratio() and row.suite != "tiny"]
    if not raced:
        return False
    figure = Figure(figsize=(12, 7), layout="constrained")
    by_layer, by_operation = figure.subplots(1, 2)
    _draw_layers(by_layer, next(iter(group_rows(raced).values())))
    _draw_means(by_operation, raced)
    figure.suptitle("convgrad's speed-up over the fastest peer in each case", fontsize=14, fontweight="bold", color=INK)
    caveat = "\nTuning mode: the peers' times come from an earlier run" if any(row.borrowed for row in raced) else ""
    figure.supxlabel(f"{run.processor}, {run.threads} threads\n{run.contenders}{caveat}", fontsize=8.5, color=FAINT_INK)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    return True
