"""One race: check every entry's results, then let them take turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from benchmarks.measure.process import PATIENCE_SECONDS, Contender, ContenderError, TooSlowError
from benchmarks.measure.results import PEERS, Timing
from benchmarks.measure.sketch import Sketch, disagreement
from benchmarks.workloads.problems import Case

# A peer this many times slower than the best peer, after so many turns, keeps its time and sits out the rest.
SIT_OUT_FACTORS = {0: 10.0, 1: 5.0, 2: 3.0}
FIRST_CALL_GRACE_SECONDS = 0.5  # page faults and set-up can cost a fast peer this much, once
# A peer's first call is cut off once it is both this long and this many times the best peer's.
CUT_OFF_SECONDS, CUT_OFF_FACTOR = 2.0, 20.0


@dataclass
class Entry:
    name: str
    contender: Contender
    case: Case
    timing: Timing = field(default_factory=Timing)
    sketches: list[Sketch] = field(default_factory=list)

    def fail(self, failure: str, detail: str = "") -> None:
        self.timing = Timing(form=self.timing.form, failure=failure, detail=detail)

    def check(self, reference: list[Sketch]) -> None:
        if self.timing.seconds and reference and (error := disagreement(self.case, self.sketches, reference)):
            self.fail("wrong", error)


@contextmanager
def failures_recorded(entry: Entry) -> Iterator[None]:
    try:
        yield
    except TooSlowError as error:
        entry.fail(str(error))
    except ContenderError as error:
        entry.fail("failed", str(error))


def _best_peer_seconds(entries: list[Entry]) -> float:
    return min((entry.timing.seconds or inf for entry in entries if entry.name in PEERS), default=inf)


def make_first_calls(entries: list[Entry]) -> list[Entry]:
    """Runs each entry once, for its results. Returns those whose library has the operation."""
    for entry in entries:
        cut_off = max(CUT_OFF_SECONDS, CUT_OFF_FACTOR * _best_peer_seconds(entries)) if entry.name in PEERS else inf
        with failures_recorded(entry):
            if form := entry.contender.ask("prepare", entry.case):
                entry.timing.form = form
                first = entry.contender.ask("first_call", patience=min(cut_off, PATIENCE_SECONDS))
                entry.timing.seconds, entry.sketches = first.seconds, first.sketches
    return [entry for entry in entries if entry.timing.form or entry.timing.failure]


def take_turns(entries: list[Entry], turns: int) -> None:
    for turn in range(turns):
        too_slow = _best_peer_seconds(entries) * SIT_OUT_FACTORS.get(turn, min(SIT_OUT_FACTORS.values()))
        if turn == 0:
            too_slow = max(too_slow, FIRST_CALL_GRACE_SECONDS)
        for entry in entries:
            timing = entry.timing
            if timing.seconds is None or (entry.name in PEERS and timing.seconds > too_slow):
                continue
            with failures_recorded(entry):
                timing.seconds = min(timing.seconds, entry.contender.ask("turn"))
                timing.turns += 1
