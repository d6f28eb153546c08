"""One table for each group of cases: the contenders' times, their speed-ups, and the other figures."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean

from benchmarks.measure.results import Result
from benchmarks.report.table import NOTHING, Table, times

SLOW = 0.9  # a speed-up under this is a loss, and not noise

Cell = float | str
Format = Callable[[float], str]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.4g}" if seconds < 1 else f"{1e3 * seconds:.0f}"


def _plain(figure: float) -> str:
    return f"{figure:.4g}" if abs(figure) < 1000 else f"{figure:.0f}"


def _cells(result: Result) -> Iterator[tuple[str, Cell, Format]]:
    """Each with its column's heading and its format."""
    for timing in result.timings:
        yield f"{timing.label} ms", timing.seconds if timing.rounds else "failed", _milliseconds
    for name, rival in result.comparisons:
        if speed_up := result.speed_up(name, rival):
            yield f"{name} vs {rival}", speed_up, times
    for heading, figure in result.figures.items():
        yield heading, figure, _plain


def _text(cell: Cell, formatted: Format) -> str:
    return cell if isinstance(cell, str) else formatted(cell)


def _table(title: str, results: list[Result], with_means: bool) -> Table:
    formats = {heading: formatted for result in results for heading, _, formatted in _cells(result)}
    # A column that only a later case has still goes with its kind.
    headings = sorted(formats, key=lambda heading: (_milliseconds, times, _plain).index(formats[heading]))
    rows = [(result.case, {heading: cell for heading, cell, _ in _cells(result)}) for result in results]
    if with_means and len(rows) > 1:
        numbers = defaultdict[str, list[float]](list)
        for heading, cell, formatted in (each for result in results for each in _cells(result)):
            if not isinstance(cell, str) and formatted is not _milliseconds:
                numbers[heading].append(cell)
        rows += [
            ("geometric mean", {h: geometric_mean(column) for h, column in numbers.items() if formats[h] is times}),
            ("least", {heading: min(column) for heading, column in numbers.items()}),
            ("most", {heading: max(column) for heading, column in numbers.items()}),
        ]
    lines = [
        [name, *(_text(cells.get(heading, NOTHING), formats[heading]) for heading in headings)]
        for name, cells in rows
        if cells
    ]
    return Table(title, ["case", *headings], lines)


def case_tables(results: Iterable[Result], with_means: bool) -> list[Table]:
    groups = defaultdict[str, list[Result]](list)
    for result in results:
        groups[f"{result.suite}, {result.group}"].append(result)
    return [_table(title, group, with_means) for title, group in groups.items()]


def is_slow(result: Result) -> bool:
    return any(speed_up < SLOW for pair in result.comparisons if (speed_up := result.speed_up(*pair)))


def failures_of(result: Result) -> list[str]:
    failures = [f"{timing.label}: {timing.failure}" for timing in result.timings if timing.failure]
    return [*failures, result.failure] if result.failure else failures


def progress_line(result: Result) -> str:
    """The whole row, since the run may be killed before its tables are printed."""
    cells = [f"{heading} {_text(cell, formatted)}" for heading, cell, formatted in _cells(result)]
    return f"{result.suite}, {result.group}: {result.case}: {'; '.join(cells + failures_of(result))}"
