"""Each target beside its figure."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.measure.results import CONVGRAD, DIRECT, TENFOLD, Row
from benchmarks.report.table import NOTHING, Table, mebibytes, percent, short_layout, times
from benchmarks.report.tables import BORROWED_NOTE
from benchmarks.report.targets import TARGETS, Target, has_failed, mean_share
from benchmarks.suites.layers import PLANNED_THREADS
from benchmarks.workloads.problems import MIB

TINY_SECONDS = 15e-6
MOST_GROWTH = 11
MEMORY_RESOLUTION = 4 * MIB  # two huge pages: a resident size cannot tell finer amounts apart


def _place(row: Row) -> str:
    return f"{row.layer} {short_layout(row.layout)}"


def _verdict(met: bool) -> str:
    return "met" if met else "missed"


def _speed_line(target: Target, rows: list[Row]) -> list[str]:
    ratios = sorted((ratio, _place(row)) for row in rows if (ratio := row.ratio(target.rival)))
    mean = geometric_mean(ratio for ratio, _ in ratios) if ratios else None
    worst, where = ratios[0] if ratios else (None, NOTHING)
    verdict, count = target.verdict(rows), target.case_count
    if verdict and len(rows) < count:
        verdict += " (in part)"
    goal, floor = (NOTHING if value is None else f"{value:g}x" for value in (target.mean, target.floor))
    figures = [times(mean), goal, times(worst), floor, where, percent(mean_share(rows))]
    return [target.label, f"{len(rows)}/{count}", *figures, verdict]


def _direct_lines(rows: list[Row]) -> Iterator[list[str]]:
    for operation in ("conv_grad", "conv"):
        if costs := [cost for row in rows if row.operation == operation and (cost := row.ratio(DIRECT))]:
            figure = f"mean {times(geometric_mean(costs))}; from {times(min(costs))} to {times(max(costs))}"
            yield [f'time of "direct" over "auto": {operation}, 3x3', NOTHING, figure, ""]


def _tiny_lines(rows: list[Row]) -> Iterator[list[str]]:
    for row in rows:
        ours, theirs = row.seconds(), row.seconds("torch") or 0
        goal = f"under {TINY_SECONDS * 1e6:.0f} µs, or PyTorch's"
        met = ours is not None and ours < max(TINY_SECONDS, theirs)
        figure = f"{ours * 1e6:.1f} µs" if ours else "failed"
        figure += f"; PyTorch {theirs * 1e6:.1f} µs" if theirs else ""
        yield [f"tiny conv_grad, channels {short_layout(row.layout)}", goal, figure, _verdict(met)]


def _pieces_lines(rows: list[Row]) -> Iterator[list[str]]:
    calls = [(pieces, f"{_place(row)} {pieces.name}") for row in rows for pieces in row.pieces]
    if not calls:
        return
    complete = not any(map(has_failed, rows))
    fewest, where = min((min(pieces.planned), place) for pieces, place in calls)
    what, met = f"pieces in a pass, for {PLANNED_THREADS} threads at batch 1", complete and fewest >= PLANNED_THREADS
    yield [what, f"at least {PLANNED_THREADS}", f"fewest {fewest} ({where})", _verdict(met)]
    largest, where = max((pieces.largest, place) for pieces, place in calls)
    figure = f"largest {times(largest)} ({where})"
    yield ["a piece over the mean of its pass", "at most 2x", figure, _verdict(complete and largest <= 2)]
    agreeing = sum(sum(pieces.planned) == pieces.executed for pieces, _ in calls)
    figure = f"{agreeing} of {len(calls)} calls"
    yield ["pieces executed as planned", "all", figure, _verdict(complete and agreeing == len(calls))]


def _scaling_lines(rows: list[Row]) -> Iterator[list[str]]:
    growths = [(ratio, f"{row.operation} {_place(row)}") for row in rows if (ratio := row.ratio(TENFOLD))]
    if not growths:
        return
    most, where = max(growths)
    within = sum(ratio <= MOST_GROWTH for ratio, _ in growths)
    figure = f"most {times(most)} ({where})"
    yield ["ten times the work: time", f"at most {MOST_GROWTH}x", figure, _verdict(within == len(rows))]
    pairs = [(row.timings[CONVGRAD].extra_bytes, row.timings[TENFOLD].extra_bytes, row) for row in rows]
    rises = [(big - small, row) for small, big, row in pairs if small is not None and big is not None]
    if rises:
        rise, row = max(rises, key=lambda pair: pair[0])
        goal = f"the same, within {MEMORY_RESOLUTION // MIB} MiB"
        figure = f"most {rise / MIB:+.1f} MiB ({row.operation} {_place(row)})"
        yield ["ten times the work: memory", goal, figure, _verdict(rise <= MEMORY_RESOLUTION)]


def _memory_lines(rows: list[Row]) -> Iterator[list[str]]:
    uses = [(t.extra_bytes, row) for row in rows for t in row.timings.values() if t.extra_bytes is not None]
    if uses:
        extra, row = max(uses, key=lambda use: use[0] / use[1].memory_bound)
        figure = f"nearest {mebibytes(extra)} of {row.memory_bound / MIB:.0f} MiB ({row.operation} {_place(row)})"
        yield ["extra memory", "inside the bound", figure, _verdict(extra <= row.memory_bound)]


def summary(rows: list[Row]) -> list[Table]:
    def of(suite: str) -> list[Row]:
        return [row for row in rows if row.suite == suite and (row.pieces or CONVGRAD in row.timings)]

    speed = [_speed_line(target, selected) for target in TARGETS if (selected := target.select(rows))]
    others = [*_direct_lines(rows), *_tiny_lines(of("tiny")), *_pieces_lines(of("pieces"))]
    others += [*_scaling_lines(of("scaling")), *_memory_lines(rows)]
    notes = [BORROWED_NOTE] if any(row.borrowed for row in rows) else []
    header = ["work", "cases", "mean", "target", "worst", "floor", "worst case", "of limit", "verdict"]
    tables = [
        Table(
            "Speed-up over the fastest peer per case, or the rival named (geometric mean)",
            header,
            speed,
            notes,
            label_columns=1,
        ),
        Table("Other figures", ["what", "target", "measured", "verdict"], others, label_columns=4),
    ]
    return [table for table in tables if table.rows]
