"""Runs a suite under the command line's options, and turns each of its cases into a result."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.measure.process import ProcessError, Processes
from benchmarks.measure.race import race
from benchmarks.measure.results import FASTEST_PEER, Result
from benchmarks.measure.suite import Case, Contender, Options, Suite


def measure_suite(name: str, suite: Suite, options: Options, versions: dict[str, str]) -> Iterator[Result]:
    """Yields each result as soon as it is measured, and adds the libraries that took part to `versions`."""
    with closing(Processes(suite, options.threads)) as processes:
        for case in suite.load()(options):
            if not options.wants(case.group, case.name):
                continue
            contenders = _chosen(case.contenders, options)
            if case.contenders and not contenders:
                continue
            result = _measure(name, replace(case, contenders=contenders), processes, options.rounds or suite.rounds)
            processes.end_case()
            versions |= processes.versions
            yield result


def _measure(suite: str, case: Case, processes: Processes, rounds: int) -> Result:
    finished = race(case, processes, rounds)
    result = Result(suite, case.group, case.name, list(case.tags), [entry.timing for entry in finished.entries])
    try:
        result.figures = case.figures(finished) if case.figures else {}
    except ProcessError as error:
        result.failure = str(error)
    return result


def _chosen(contenders: Sequence[Contender], options: Options) -> list[Contender]:
    """Those that the options name, with their twins from another build. Rivals that are left out are forgotten."""
    if options.contenders:
        contenders = [
            each for each in contenders if each.name in options.contenders or each.label in options.contenders
        ]
    names = {each.name for each in contenders} | {FASTEST_PEER for each in contenders if each.role == "peer"}
    chosen = []
    for contender in contenders:
        contender = replace(contender, rivals=tuple(rival for rival in contender.rivals if rival in names))
        if options.against and contender.role == "convgrad":
            twin = _in_other_build(contender, options.against)
            chosen += [replace(contender, rivals=(*contender.rivals, twin.name)), twin]
        else:
            chosen.append(contender)
    return chosen


def _in_other_build(contender: Contender, build: Path) -> Contender:
    setup = replace(contender.setup, build=build)
    return replace(contender, name=f"other build's {contender.name}", role="baseline", rivals=(), setup=setup)
