"""What a run measured, its JSON form, and the statistic. Every report is made from this alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

# A peer is another library, and competes to be the fastest peer. A baseline is compared only where it is named.
Role = Literal["convgrad", "peer", "baseline"]
Figures = dict[str, float | str]  # by the column's heading, which has the unit

FASTEST_PEER = "fastest peer"
SHARE_OF_LIMIT = "% of limit"  # the figure that the summary shows beside a speed-up


@dataclass
class Timing:
    """One contender in one case."""

    name: str
    form: str
    role: Role
    rivals: list[str]
    rounds: list[float] = field(default_factory=list)  # the seconds of a call, in each round that it took part in
    failure: str = ""  # why it has no time

    @property
    def label(self) -> str:
        return f"{self.name}, {self.form}" if self.form else self.name

    @property
    def seconds(self) -> float:
        return median(self.rounds)


@dataclass
class Result:
    """One case of any suite."""

    suite: str
    group: str
    case: str
    tags: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)
    failure: str = ""  # why it has no figures

    @property
    def has_failed(self) -> bool:
        """A peer's fault is only noted."""
        return bool(self.failure) or any(timing.failure for timing in self.timings if timing.role != "peer")

    @property
    def comparisons(self) -> list[tuple[str, str]]:
        """Each contender's name with each of its rivals'."""
        return list(dict.fromkeys((timing.name, rival) for timing in self.timings for rival in timing.rivals))

    def fastest(self, name: str) -> Timing | None:
        """The fastest form of the contender with this name, or the fastest peer."""
        named = [each for each in self.timings if (each.role == "peer" if name == FASTEST_PEER else each.name == name)]
        return min((timing for timing in named if timing.rounds), key=lambda timing: timing.seconds, default=None)

    def speed_up(self, name: str, rival: str) -> float | None:
        """The median over the rounds of the rival's time over this one's.

        A shared machine's speed changes more slowly than a round, so it cancels in each ratio.
        """
        ours, theirs = self.fastest(name), self.fastest(rival)
        if ours is None or theirs is None:
            return None
        return median(their / our for our, their in zip(ours.rounds, theirs.rounds, strict=False))


@dataclass
class Run:
    machine: str
    threads: int
    date: str
    is_partial: bool = False  # not every case and contender had its suite's rounds, so no target is judged
    versions: dict[str, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    @property
    def description(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in sorted(self.versions.items()))
        return f"{self.machine}, {self.threads} threads, {self.date}\n{versions}"

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self)))


def _result(fields: dict[str, Any]) -> Result:
    return replace(Result(**fields), timings=[Timing(**timing) for timing in fields["timings"]])


def _run(fields: dict[str, Any]) -> Run:
    return replace(Run(**fields), results=[_result(result) for result in fields["results"]])


def load(paths: Sequence[Path]) -> Run:
    """Merges saved runs. Where they share a case, the later file wins."""
    runs = [_run(json.loads(path.read_text())) for path in paths]
    if len({(run.machine, run.threads) for run in runs}) > 1:
        raise ValueError("the saved runs differ in machine or thread count")
    results = {(result.suite, result.group, result.case): result for run in runs for result in run.results}
    versions = {name: version for run in runs for name, version in run.versions.items()}
    last, is_partial = runs[-1], any(run.is_partial for run in runs)
    return Run(last.machine, last.threads, last.date, is_partial, versions, list(results.values()))
