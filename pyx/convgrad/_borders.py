"""The padding modes: their names, and which cell of an axis each padded position repeats."""

from collections.abc import Iterator
from typing import Any

MODES = ("zeros", "reflect", "symmetric", "edge", "wrap")  # in the order of convgrad.h
NAMES = {mode: mode for mode in MODES} | {"constant": "zeros", "replicate": "edge", "circular": "wrap"}


def read_padding_mode(value: Any) -> str:
    """The mode's name in MODES."""
    if isinstance(value, str) and value.lower() in NAMES:
        return NAMES[value.lower()]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"padding_mode is {value!r}; expected one of {', '.join(map(repr, NAMES))}")


def stretches(positions: range, length: int, mode: str) -> Iterator[tuple[slice, slice | None]]:
    """Cuts the positions, which count from the first cell, into runs: where each lies among them, and its cells.

    A run that repeats one cell has only that cell, and a run of zeros has None.
    """
    period = {"wrap": length, "symmetric": 2 * length}.get(mode, 2 * length - 2)
    at = positions.start
    while at < positions.stop:
        count = (min(positions.stop, 0) if at < 0 else positions.stop) - at
        cells: slice | None = None
        if 0 <= at < length or (mode not in ("zeros", "edge") and length > 1):
            first = at if 0 <= at < length else at % period
            count = min(count, (length if first < length else period) - first)
            mirrored = period - first - (mode == "symmetric")
            cells = slice(first, first + count)
            if first >= length:
                cells = slice(mirrored, mirrored - count if mirrored >= count else None, -1)
        elif mode != "zeros":
            cells = slice(0, 1) if at < 0 else slice(length - 1, length)
        yield slice(at - positions.start, at - positions.start + count), cells
        at += count
