"""`python -m benchmarks`: measure or load, then report."""

import sys
from argparse import Namespace
from contextlib import closing
from datetime import date
from pathlib import Path
from time import monotonic

from benchmarks.arguments import chosen_suites, is_chosen, is_narrowed, parse_arguments
from benchmarks.measure.machine import processor_name
from benchmarks.measure.results import Run, load
from benchmarks.measure.session import Options, Session
from benchmarks.report.summary import summary
from benchmarks.report.tables import tables
from benchmarks.report.targets import has_failed
from benchmarks.suites.layers import SUITES

OUTPUT_FOLDER = Path("build/benchmarks")


def _say(message: str, end: str = "\n") -> None:
    print(f"\r\033[K{message}" if sys.stderr.isatty() else message, end=end, file=sys.stderr, flush=True)


def _load(paths: list[Path]) -> Run:
    try:
        return load(paths)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the saved runs: {error}")


def _default_json(arguments: Namespace) -> Path:
    """Only a full race gets the plain name, so that a quick look never overwrites one."""
    name = "+".join(arguments.suites or chosen_suites(arguments))
    mode = "-tune" if arguments.tune else "-peers" if arguments.peers_only else ""
    return OUTPUT_FOLDER / f"{name}{mode}{'-part' if is_narrowed(arguments) else ''}.json"


def _measure(arguments: Namespace, path: Path) -> Run:
    saved = _load(arguments.tune) if arguments.tune else None
    run = Run(processor_name(), arguments.threads, date.today().isoformat(), dict(saved.versions) if saved else {})
    if saved and (saved.processor, saved.threads) != (run.processor, run.threads):
        sys.exit(f"the saved peers ran on {saved.processor} with {saved.threads} threads, which this run does not")
    peers, with_convgrad = tuple(arguments.peers), not arguments.peers_only
    options = Options(arguments.turns, peers, with_convgrad, arguments.memory, arguments.split_wrt, saved)
    for suite in map(SUITES.__getitem__, chosen_suites(arguments)):
        cases = [c for c in suite.cases if is_chosen(arguments, c.operation, c.layer.name, c.kind, c.layout, c.dtype)]
        if not cases or not (with_convgrad or suite.peers):
            continue
        began = monotonic()
        try:
            with closing(Session(run, suite, options)) as session:
                for done, row in enumerate(session.measure(cases), 1):
                    if sys.stderr.isatty():
                        _say(f"{suite.name} {done}/{len(cases)}: {row.operation} {row.layer} {row.layout}", end="")
        finally:
            run.save(path)  # also after Ctrl-C
        _say(f"{suite.name}: {len(cases)} cases in {monotonic() - began:.0f} s, saved in {path}")
    return run


def _chosen_from_saved(arguments: Namespace) -> Run:
    run, suites = _load(arguments.load), chosen_suites(arguments)
    rows = [row for name in suites for row in run.rows if row.suite == name]
    run.rows = [row for row in rows if is_chosen(arguments, row.operation, row.layer, row.kind, row.layout, row.dtype)]
    if arguments.json:
        run.save(arguments.json)
    return run


def _print_report(run: Run, arguments: Namespace) -> None:
    in_the_manual = [row for row in run.rows if (row.suite, row.operation) == ("main", "conv_grad")]
    by_layer = [] if arguments.summary else tables(in_the_manual if arguments.markdown else run.rows)
    for table in by_layer + summary(run.rows):
        table.show(arguments.markdown)
    print(f"{run.processor}, {run.threads} threads, {run.date}.\n{run.contenders}.")


def main() -> int:
    arguments = parse_arguments()
    path = arguments.json or (OUTPUT_FOLDER / "loaded.json" if arguments.load else _default_json(arguments))
    run = _chosen_from_saved(arguments) if arguments.load else _measure(arguments, path)
    if not run.rows:
        sys.exit("no case fits these options")
    _print_report(run, arguments)
    if arguments.chart or not arguments.tune:
        from benchmarks.report.chart import draw_chart  # matplotlib is slow to import, and tuning should be quick

        chart = arguments.chart or path.with_suffix(".png")
        if draw_chart(run, chart):
            _say(f"chart in {chart}")
    return int(any(map(has_failed, run.rows)))  # a missed target is a result; a wrong or failing convgrad is an error


if __name__ == "__main__":
    sys.exit(main())
