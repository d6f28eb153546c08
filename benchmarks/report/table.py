"""A table of text, for a terminal or as Markdown for the manual."""

from dataclasses import dataclass
from itertools import compress

NOTHING = "-"
TIMES = "\N{MULTIPLICATION SIGN}"
TERMINAL_ONLY = ("target", "verdict")  # the manual says only what was measured
LINE_WIDTH = 160  # a wider table is printed in several blocks


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int = 1  # aligned left, and repeated in each block; the figures after them are aligned right

    def text(self) -> str:
        columns = []
        for number, cells in enumerate(zip(self.header, *self.rows, strict=True)):
            align = str.ljust if number < self.label_columns else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
        labels = columns[: self.label_columns]
        blocks = [list(labels)]
        for column in columns[self.label_columns :]:
            if len(blocks[-1]) > len(labels) and sum(len(each[0]) + 2 for each in [*blocks[-1], column]) > LINE_WIDTH:
                blocks.append(list(labels))
            blocks[-1].append(column)
        texts = []
        for block in blocks:
            header, *rows = ("  ".join(cells) for cells in zip(*block, strict=True))
            texts.append("\n".join(line.rstrip() for line in (header, "-" * len(header), *rows)))
        return f"{self.title}\n" + "\n\n".join(texts)

    def markdown(self) -> str:
        rule = ["---" if column < self.label_columns else "--:" for column in range(len(self.header))]
        shown = [heading not in TERMINAL_ONLY for heading in self.header]
        lines = [f"| {' | '.join(compress(line, shown))} |" for line in (self.header, rule, *self.rows)]
        return "\n".join([f"### {self.title}", "", *lines])


def times(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}"
