"""The race: prepare every contender, check its results, then let those that are right take turns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

from benchmarks.measure.process import Process, ProcessError, Processes, ThisProcess
from benchmarks.measure.results import Timing
from benchmarks.measure.suite import Case, Check, Contender
from benchmarks.measure.worker import Worker, describe

# Some peers take a hundred times as long as others. These two rules save that time, and never apply to the fastest.
# A peer's first call is cut off once it is both this long and this many times the fastest peer's so far.
CUT_OFF_SECONDS, CUT_OFF_FACTOR = 2.0, 20.0
# A peer leaves the race once its best round is this many times the fastest peer's time: after one round, and later.
FIRST_DROP_FACTOR, LATER_DROP_FACTOR = 5.0, 3.0


@dataclass
class Entry:
    """A contender in a race."""

    contender: Contender
    process: Process | ThisProcess
    timing: Timing
    first_seconds: float = inf
    outputs: Sequence[Any] = ()  # of its first call, until they have been checked

    def inspect(self) -> Any:
        """The answer of its `TimedCall.inspect`."""
        return self.process.ask(Worker.inspect)


@dataclass(frozen=True)
class Race:
    """A finished race, whose processes still hold their calls."""

    entries: list[Entry]
    processes: Processes

    @property
    def finishers(self) -> dict[str, Entry]:
        """Those that have a time, by label."""
        return {entry.contender.label: entry for entry in self.entries if entry.timing.rounds}


def race(case: Case, processes: Processes, rounds: int) -> Race:
    """A contender that fails, or whose results are wrong or cannot be checked, gets a failure in place of a time."""
    entries: list[Entry] = []
    for contender in case.contenders:
        fastest_peer = min((entry.first_seconds for entry in entries if entry.timing.role == "peer"), default=inf)
        cut_off = max(CUT_OFF_SECONDS, CUT_OFF_FACTOR * fastest_peer) if contender.role == "peer" else inf
        if entry := _enter(contender, _check_of(contender, case), processes, cut_off):
            entries.append(entry)
    _check_results(case, entries, processes)

    running = entries
    for round_number in range(rounds):
        running = [entry for entry in running if not entry.timing.failure]
        if round_number:
            running = _without_slow_peers(running, FIRST_DROP_FACTOR if round_number == 1 else LATER_DROP_FACTOR)
        for entry in running:
            with _failures_recorded(entry):
                entry.timing.rounds.append(entry.process.ask(Worker.take_turn, processes.suite.turn_seconds))
    return Race(entries, processes)


def _check_of(contender: Contender, case: Case) -> Check:
    if check := contender.check or case.check:
        return check
    raise ValueError(f"{case.name} has no check for {contender.label}")


@contextmanager
def _failures_recorded(entry: Entry) -> Iterator[None]:
    try:
        yield
    except ProcessError as error:
        entry.timing.rounds, entry.timing.failure = [], str(error)


def _enter(contender: Contender, check: Check, processes: Processes, cut_off: float = inf) -> Entry | None:
    """Prepares the contender and makes its first call. Gives None if it has no way to do the case."""
    timing = Timing(contender.name, contender.form, contender.role, list(contender.rivals))
    entry = Entry(contender, processes.get(contender.label, contender.setup), timing)
    with _failures_recorded(entry):
        if not entry.process.ask(Worker.prepare, contender.prepare):
            return None
        first_call = entry.process.ask(Worker.first_call, check.sketched, timeout_seconds=cut_off)
        entry.first_seconds, entry.outputs = first_call
    return entry


def _check_results(case: Case, entries: list[Entry], processes: Processes) -> None:
    entered: dict[str, Entry | None] = {entry.contender.label: entry for entry in entries}

    def failure_of(entry: Entry, check: Check) -> str:
        failures = []
        for contender in check.references:
            if contender.label not in entered:
                entered[contender.label] = _enter(contender, check, processes)
            if (reference := entered[contender.label]) is None or not reference.outputs:
                why = reference.timing.failure if reference else ""
                failures.append(f"not checked, as {contender.label} gave no result" + (f" ({why})" if why else ""))
            elif difference := _difference(entry.outputs, reference.outputs, check):
                failures.append(f"wrong by {contender.label}: {difference}")
            else:
                return ""
        return "; ".join(failures) or "not checked, as there is no reference"

    for entry in entries:
        entry.timing.failure = entry.timing.failure or failure_of(entry, _check_of(entry.contender, case))
    for checked in filter(None, entered.values()):
        checked.outputs = ()  # on a GPU, the timed calls then find this memory in the pools


def _difference(results: Sequence[Any], reference: Sequence[Any], check: Check) -> str:
    """Says how the results are wrong, or nothing if they are right."""
    if len(results) != len(reference):
        return f"{len(results)} results instead of {len(reference)}"
    for number, (found, expected) in enumerate(zip(results, reference, strict=True)):
        if found.shape != expected.shape:
            return f"result {number} has shape {tuple(found.shape)} instead of {tuple(expected.shape)}"
        try:
            distance = check.distance(found, expected)
        except (MemoryError, RuntimeError) as error:  # as a GPU reports a kernel's fault, or that it is full
            return f"result {number} cannot be compared ({describe(error)})"
        if not distance <= check.tolerance:
            return f"result {number} is off by {distance:.1e}"
    return ""


def _without_slow_peers(entries: list[Entry], factor: float) -> list[Entry]:
    fastest = min((entry.timing.seconds for entry in entries if entry.timing.role == "peer"), default=inf)
    return [entry for entry in entries if entry.timing.role != "peer" or min(entry.timing.rounds) <= factor * fastest]
