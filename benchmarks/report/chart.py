"""The chart: the first group of cases one by one, and beside it the mean of every group."""

import re
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure.results import FASTEST_PEER, Run
from benchmarks.report.summary import Comparison, comparisons_of
from benchmarks.report.table import TIMES

# By the last word of a case's name: the bar's offset from its label, its colour, and its entry in the legend.
LAYOUT_BARS = {
    " first": (-0.2, "#1f5fa8", "channels first"),
    " last": (0.2, "#7db4e6", "channels last"),
    "": (0.0, "#1f5fa8", None),
}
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


def _draw_cases(axes: Axes, comparison: Comparison) -> None:
    """A layer's two layouts share a label."""
    speed_ups = {case: ratio for ratio, case in comparison.speed_ups}
    layers = list(dict.fromkeys(re.sub(" (first|last)$", "", result.case) for result in comparison.results))
    for ending, (offset, colour, legend) in LAYOUT_BARS.items():
        shown = {at + offset: ratio for at, layer in enumerate(layers) if (ratio := speed_ups.get(layer + ending))}
        bars = axes.barh(list(shown), list(shown.values()), 0.38, color=colour, label=legend)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7.5, color=FAINT_INK)
        if shown and legend:
            axes.legend(frameon=False, fontsize=9, loc="upper right")
    _style(axes, f"{comparison.suite}, {comparison.work}", layers, list(speed_ups.values()))


def _draw_means(axes: Axes, comparisons: list[Comparison]) -> None:
    labels = [f"{c.suite}, {c.work}" + ("" if c.name == "convgrad" else f", {c.name}") for c in comparisons]
    means = [comparison.mean for comparison in comparisons]
    bars = axes.barh(range(len(means)), means, 0.6, color=MEAN_COLOUR)
    axes.bar_label(bars, fmt=f"%.1f{TIMES}", padding=3, fontsize=9, color=INK)
    _style(axes, "Geometric mean over the cases", labels, means)


def draw_chart(run: Run, path: Path) -> None:
    comparisons = [comparison for comparison in comparisons_of(run.results) if comparison.rival == FASTEST_PEER]
    if not comparisons:
        sys.exit("There is no chart, as no case was raced against a peer.")
    figure = Figure(figsize=(12, 7), layout="constrained")
    by_case, by_group = figure.subplots(1, 2)
    _draw_cases(by_case, comparisons[0])
    _draw_means(by_group, comparisons)
    figure.suptitle("convgrad's speed-up over the fastest peer in each case", fontsize=14, fontweight="bold", color=INK)
    caption = re.sub(r" in /[^,]*", "", run.description)  # the manual's reader has no use for a build's folder
    figure.supxlabel(caption, fontsize=8.5, color=FAINT_INK)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
