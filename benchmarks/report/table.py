"""A table of text, for a terminal or as Markdown for the manual, and the formats of the figures in it."""

from dataclasses import dataclass, field
from itertools import compress

from benchmarks.workloads.problems import MIB

NOTHING = "-"
TIMES = "\N{MULTIPLICATION SIGN}"
# Columns for whoever tunes convgrad. The manual says only what was measured.
TERMINAL_ONLY = {"target", "floor", "verdict", "cases", "bound", "direct", "vs direct", "paddle", "jax", "numpy"}


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    label_columns: int = 2  # aligned left; the figures after them are aligned right

    def _aligned(self) -> list[list[str]]:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        sides = ["<" if column < self.label_columns else ">" for column in range(len(widths))]
        return [[f"{cell:{s}{w}}" for cell, s, w in zip(line, sides, widths, strict=True)] for line in lines]

    def text(self) -> str:
        header, *rows = ("  ".join(line).rstrip() for line in self._aligned())
        return "\n".join([self.title, header, "-" * len(header), *rows, *self.notes])

    def markdown(self) -> str:
        rule = ["---" if column < self.label_columns else "--:" for column in range(len(self.header))]
        shown = [heading not in TERMINAL_ONLY for heading in self.header]
        lines = [f"| {' | '.join(compress(line, shown))} |" for line in (self.header, rule, *self.rows)]
        return "\n\n".join([f"### {self.title}", "\n".join(lines), *self.notes])

    def show(self, markdown: bool) -> None:
        print(self.markdown() if markdown else self.text(), end="\n\n")


def times(ratio: float | None) -> str:
    return NOTHING if ratio is None else f"{ratio:.2f}{TIMES}"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def mebibytes(size: int | None) -> str:
    return NOTHING if size is None else f"{size / MIB:.1f}"


def short_layout(layout: str) -> str:
    return layout.removeprefix("channels_")
