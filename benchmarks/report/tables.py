"""One table per suite and operation."""

from collections.abc import Iterable

from benchmarks.measure.results import COMPILED, CONVGRAD, DIRECT, ONE_THREAD, PEERS, TENFOLD, Row
from benchmarks.report.table import NOTHING, Table, mebibytes, percent, short_layout, times
from benchmarks.workloads.problems import MIB

FULL_TURNS = 7
BORROWED_NOTE = "TUNING MODE: the peers' times come from an earlier run, so these are not same-run ratios."


def group_rows(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.suite, row.operation), []).append(row)
    return groups


def _sat_out(row: Row, name: str) -> bool:
    return name in PEERS and row.seconds(name) is not None and row.timings[name].turns < FULL_TURNS


def _time_cell(row: Row, name: str, per_second: float) -> str:
    if name not in row.timings:
        return NOTHING
    if (seconds := row.seconds(name)) is None:
        return row.timings[name].failure
    return f"{'~' if _sat_out(row, name) else ''}{seconds * per_second:.2f}"


def _memory_cell(row: Row, name: str) -> str:
    return mebibytes(row.timings[name].extra_bytes) if name in row.timings else NOTHING


def _share_cell(row: Row) -> str:
    if row.share_of_limit is None:
        return NOTHING
    return f"{percent(row.share_of_limit)} {'copy' if row.is_memory_bound else 'peak'}"


def _notes(rows: list[Row]) -> list[str]:
    notes = [BORROWED_NOTE] if any(row.borrowed for row in rows) else []
    if any(_sat_out(row, name) for row in rows for name in row.timings):
        notes.append(f"~ Far behind the best peer, so it sat out some of the {FULL_TURNS} turns.")
    if unchecked := sorted({row.layer for row in rows if not row.reference and not row.pieces and row.seconds()}):
        notes.append(f"Not checked, for want of a reference: {', '.join(unchecked)}.")
    problems: dict[str, list[str]] = {}
    for row in rows:
        for name, timing in row.timings.items():
            if timing.detail:
                problem = f"{name} {timing.failure}: {timing.detail}"
                problems.setdefault(problem, []).append(f"{row.layer} {short_layout(row.layout)}")
    return notes + [f"{', '.join(places)}: {problem}" for problem, places in problems.items()]


def _limits_text(rows: list[Row]) -> str:
    limits = rows[0].limits
    if limits is None:
        return ""
    return f"; FMA peak {limits.flops_per_second / 1e9:.0f} GFLOP/s, copy {limits.bytes_per_second / 1e9:.0f} GB/s"


def _timing_table(suite: str, operation: str, rows: list[Row]) -> Table:
    unit, per_second = ("µs", 1e6) if suite == "tiny" else ("ms", 1e3)
    order = (CONVGRAD, "dx", "dw", DIRECT, ONE_THREAD, TENFOLD, *PEERS, COMPILED)
    names = [name for name in order if any(name in row.timings for row in rows)]
    columns = {
        "layer": [row.layer for row in rows],
        "channels": [NOTHING if operation == "slice_grad" else short_layout(row.layout) for row in rows],
        **{name: [_time_cell(row, name, per_second) for row in rows] for name in names},
        "speed-up": [times(row.ratio()) for row in rows],
        "vs direct": [times(row.ratio(DIRECT)) for row in rows],
        "vs compile": [times(row.ratio(COMPILED)) for row in rows],
        "vs 1 thread": [times(row.ratio(ONE_THREAD)) for row in rows],
        "growth": [times(row.ratio(TENFOLD)) for row in rows],
        "of limit": [_share_cell(row) for row in rows],
        "extra MiB": [_memory_cell(row, CONVGRAD) for row in rows],
        "tenfold MiB": [_memory_cell(row, TENFOLD) for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {NOTHING}}
    if "extra MiB" in columns:
        columns["bound"] = [f"{row.memory_bound / MIB:.0f}" for row in rows]
    title = f"{operation}, {'float32' if suite == 'main' else suite} ({unit}{_limits_text(rows)})"
    lines = [list(line) for line in zip(*columns.values(), strict=True)]
    return Table(title, list(columns), lines, _notes(rows), label_columns=1 + ("channels" in columns))


def _pieces_table(rows: list[Row]) -> Table:
    lines = [
        [row.layer, short_layout(row.layout), p.name, p.algorithm, " + ".join(map(str, p.planned)), str(p.executed)]
        for row in rows
        for p in row.pieces
    ]
    header = ["layer", "channels", "call", "algorithm", "planned", "executed"]
    return Table("Pieces of work for 64 threads", header, lines, _notes(rows), label_columns=4)


def tables(rows: list[Row]) -> list[Table]:
    return [
        _pieces_table(group) if suite == "pieces" else _timing_table(suite, operation, group)
        for (suite, operation), group in group_rows(rows).items()
    ]
