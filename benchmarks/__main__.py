"""`python -m benchmarks SUITE...`: measure or load, then report."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path

from benchmarks.arguments import parse_arguments
from benchmarks.measure.machine import processor_name
from benchmarks.measure.results import Run, load
from benchmarks.measure.session import measure_suite
from benchmarks.measure.suite import Options
from benchmarks.report.summary import summary_table
from benchmarks.report.table import Table
from benchmarks.report.tables import case_tables, failures_of, is_slow, progress_line
from benchmarks.suites import SUITES

OUTPUT_FOLDER = Path("build/benchmarks")


def measure(suites: Mapping[str, Options], threads: int, path: Path) -> tuple[Run, list[str]]:
    """The run, and what kept it from being the one that was asked for."""
    for name in suites:
        SUITES[name].load()  # a missing library should show now, and not after an hour
    is_narrowed = any(options.pattern or options.contenders or options.rounds for options in suites.values())
    run, faults = Run(processor_name(), threads, date.today().isoformat(), is_partial=True), []
    try:
        for name, options in suites.items():
            for result in measure_suite(name, SUITES[name], options, run.versions):
                run.results.append(result)
                print(progress_line(result), file=sys.stderr, flush=True)
        run.is_partial = is_narrowed
        raced = {name for result in run.results for each in result.timings for name in (each.name, each.label)}
        named = dict.fromkeys(name for options in suites.values() for name in options.contenders)
        faults += [f"No case had a contender {name!r}." for name in named if name not in raced]
    except KeyboardInterrupt:
        faults.append("The run was interrupted.")
    finally:
        if run.results:
            run.save(path)
            print(f"Saved in {path}\n", file=sys.stderr)
    return run, faults


def load_chosen(given: Namespace) -> Run:
    try:
        run = load(given.load)
    except (OSError, ValueError, TypeError, KeyError) as error:
        sys.exit(f"Cannot load the saved runs: {error}")
    run.results = [r for r in run.results if r.suite in given.suites and given.options.wants(r.group, r.case)]
    run.is_partial |= bool(given.cases)
    if given.save:
        run.save(given.save)
    return run


def report(run: Run, given: Namespace) -> None:
    shown = {"all": run.results, "slow": list(filter(is_slow, run.results)), "summary": []}[given.show]
    for table in [*case_tables(shown, with_means=given.show == "all"), summary_table(run)]:
        if table.rows:
            print(table.markdown() if given.markdown else table.text(), end="\n\n")
    for result in run.results:
        for failure in failures_of(result):
            print(f"{result.suite}, {result.group}: {result.case}: {failure}")
    print(run.description)
    if given.chart:
        from benchmarks.report.chart import draw_chart  # only this needs matplotlib

        draw_chart(run, given.chart)


def main(words: Sequence[str] | None = None) -> str | None:
    """Returns what went wrong. A missed target is a result, but a wrong or failing convgrad is an error."""
    given = parse_arguments(words)
    if given.list:
        rows = [[name, "yes" if suite.in_all else "no", suite.about] for name, suite in SUITES.items()]
        print(Table("Suites", ["suite", 'in "all"', "measures"], rows, label_columns=3).text())
        return None
    path = given.save or OUTPUT_FOLDER / f"{datetime.now():%Y%m%d-%H%M%S}.json"
    run, faults = (load_chosen(given), []) if given.load else measure(given.suites, given.threads, path)
    if run.results:
        report(run, given)
    else:
        faults.append("No case was measured.")
    if failures := sum(result.has_failed for result in run.results):
        faults.append(f"{failures} of {len(run.results)} cases failed.")
    return " ".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
