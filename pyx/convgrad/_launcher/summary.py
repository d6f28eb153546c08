"""The text of ``--report`` and ``--compare``."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from convgrad._adapter.records import Entry
from convgrad._adapter.report_text import comparison_table, comparison_totals, counted, duration
from convgrad._launcher.journal import Run
from convgrad._launcher.settings import Settings
from convgrad.ops.explain import gains_from_integers

_MOST_ROWS = 5  # of operators, and of reasons, so that the summary fits a screen
_SMALL_SHARE = 0.1  # of a run: speeding up less than this is hardly noticed
_WIDE_CHANNELS = 128  # from which algorithm="fast" gains
_LARGE_DIFFERENCE = 1e-4  # over a hundred times float32's rounding
_NO_CALLS = """convgrad: the program made no call that convgrad was offered, so it ran as it does without.
convgrad takes the convolutions and norms of PyTorch, JAX and Paddle on the CPU."""


def describe_run(runs: dict[str, Run], settings: Settings) -> str:
    """The long table of a comparison comes first, so that the summary is what stays on the screen."""
    tables = [comparison_table(run.totals.comparisons, name) for name, run in runs.items() if run.totals.comparisons]
    summaries = [_compiled(run) if name == "JAX" else _timed(name, run, settings) for name, run in runs.items()]
    return "\n\n".join("\n".join(lines) for lines in (*tables, *summaries)) or _NO_CALLS


def _compiled(run: Run) -> Iterator[str]:
    """JAX's calls are seen as they are compiled, and not as they run."""
    yield "convgrad: JAX's convolutions, as they were compiled"
    yield from _taken_and_left("XLA", run.totals.entries, lambda entries: counted(_calls(entries), "convolution"))
    yield "Next: JAX's calls are not timed, so time the program with and without the launcher."


def _timed(framework: str, run: Run, settings: Settings) -> Iterator[str]:
    entries, comparisons = run.totals.entries, run.totals.comparisons
    # A worker that loads data may make one small call in all its life, which must not dilute the shares.
    busiest = max(run.processes, key=lambda process: process.call_seconds)
    run_seconds = _seconds(entries) * busiest.seconds / busiest.call_seconds  # of all, were they as busy

    def amount(chosen: list[Entry]) -> str:
        share = _seconds(chosen) / run_seconds
        return f"{counted(_calls(chosen), 'call')}, {duration(_seconds(chosen))}, {share:.0%} of the run"

    yield (
        f"convgrad: {framework}'s calls in a run of {duration(busiest.seconds)}"
        + ", without the time spent comparing" * bool(comparisons)
    )
    if len(run.processes) > 1:
        yield f"Calls and times are summed over {len(run.processes)} processes. Shares are scaled to the busiest."
    yield f"Convolutions: {amount([entry for entry in entries if _is_convolution(entry)])}"
    yield from _taken_and_left(framework, entries, amount)
    if comparisons:
        yield from comparison_totals(comparisons, framework)
    yield from (f"Next: {step}" for step in _next_steps(framework, run, run_seconds, settings))


def _taken_and_left(framework: str, entries: list[Entry], amount: Callable[[list[Entry]], str]) -> Iterator[str]:
    """Those that were taken are summed by operator, and the others by reason."""
    for title, is_left in ("On convgrad", False), (f"Left to {framework}", True):
        chosen = [entry for entry in entries if (entry.reason is not None) == is_left]
        yield f"{title}: {amount(chosen) if chosen else 'none'}"
        groups: dict[str, list[Entry]] = defaultdict(list)
        for entry in chosen:
            groups[entry.reason or entry.operator].append(entry)
        rows = sorted(groups.items(), key=lambda row: (-_seconds(row[1]), -_calls(row[1])))
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS - 1 :] = [("others", [entry for _, group in rows[_MOST_ROWS - 1 :] for entry in group])]
        yield from (f"  {name}: {amount(group)}" for name, group in rows)


def _next_steps(framework: str, run: Run, run_seconds: float, settings: Settings) -> Iterator[str]:
    entries, comparisons = run.totals.entries, run.totals.comparisons
    taken = [entry for entry in entries if entry.reason is None]
    saved_seconds = sum(each.framework_seconds - each.seconds for each in comparisons)
    if settings.algorithm != "direct" and any(each.difference > _LARGE_DIFFERENCE for each in comparisons):
        yield "--algorithm direct sums plain products. 16-bit types differ by their own rounding even so."
    if saved_seconds < 0:
        yield f"run it without convgrad, as {framework} is faster on these calls."
    elif _seconds(entries) + saved_seconds < _SMALL_SHARE * run_seconds:
        yield "most of the time was elsewhere, as in start-up, data, attention or Linear. Try a longer run."
    elif _seconds(taken) < _seconds(entries) / 2:
        yield f"most of the time is in calls that were left to {framework}; see the reasons above."
    else:
        if framework == "PyTorch" and not settings.compare:
            yield "--compare measures the time saved, and how far the results differ."
        if framework == "PyTorch" and any(entry.operator.startswith("native_") for entry in taken):
            yield 'model.compile(backend="convgrad") also fuses the norms and activations.'
        wide_seconds = _seconds([entry for entry in taken if _is_wide(entry)])
        if settings.algorithm == "auto" and wide_seconds > _SMALL_SHARE * run_seconds and gains_from_integers():
            yield "--algorithm fast can speed up the wide layers, at the precision of TF32."


def _is_convolution(entry: Entry) -> bool:
    return "conv" in entry.operator or "resnet_unit" in entry.operator


def _is_wide(entry: Entry) -> bool:
    """Whether an operand after the first looks like a filter with many channels on both sides."""
    filters = [shape for shape in entry.shapes[1:] if len(shape) > 2 and min(shape[:2]) >= _WIDE_CHANNELS]
    return _is_convolution(entry) and bool(filters)


def _calls(entries: list[Entry]) -> int:
    return sum(entry.calls for entry in entries)


def _seconds(entries: list[Entry]) -> float:
    return sum(entry.seconds for entry in entries)
