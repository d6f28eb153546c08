"""The records that describe a suite: its cases, their contenders, and the calls that are timed."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from benchmarks.measure.checks import Distance
from benchmarks.measure.results import FASTEST_PEER, Figures, Role

if TYPE_CHECKING:
    from benchmarks.measure.race import Race

# glibc's malloc then never gives memory back, so that nobody wins or loses on page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
DEFAULT_ALLOCATOR: Mapping[str, str] = {}


def as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def wall_seconds(run: Callable[[], object]) -> float:
    began = perf_counter()
    run()
    return perf_counter() - began


@dataclass(frozen=True)
class TimedCall:
    """A contender's work on one case, ready to run in the contender's process. Only `run` is timed."""

    run: Callable[[], Any]
    export: Callable[[Any], Sequence[Any]] = as_list  # from what `run` returned to the arrays that are checked
    timer: Callable[[Callable[[], object]], float] = wall_seconds
    inspect: Callable[[], Any] = lambda: None  # answers `Entry.inspect`, for figures that are not times


@dataclass(frozen=True)
class Setup:
    """How one process differs from the others of its suite."""

    threads: int | None = None  # by default the run's
    environment: Mapping[str, str] = field(default_factory=dict)
    first_import: str | None = None  # a module to load before any other library
    build: Path | None = None  # a folder whose pyx/ holds the convgrad to use


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work. Contenders with the same label share a process from one case to the next."""

    name: str
    # Is pickled and called in the contender's process, so it is a module's function or a partial of one.
    # None means that the library has no sensible way to do this case.
    prepare: Callable[[], TimedCall | None]
    role: Role = "convgrad"
    rivals: tuple[str, ...] = ()  # the names that it gets a speed-up over
    form: str = ""  # of several contenders with one name, the fastest counts
    setup: Setup = Setup()
    check: "Check | None" = None  # in place of the case's, for a contender that computes something else

    @property
    def label(self) -> str:
        return f"{self.name}, {self.form}" if self.form else self.name


def our(prepare: Callable[[], TimedCall | None], *more_rivals: str) -> Contender:
    """convgrad in the usual race, which is against the fastest peer."""
    return Contender("convgrad", prepare, rivals=(FASTEST_PEER, *more_rivals))


@dataclass(frozen=True)
class Check:
    """Results are right if they are within the tolerance of a reference's.

    A reference runs only if those before it fail or disagree, and only once if it is also in the race.
    """

    references: Sequence[Contender]
    distance: Distance
    tolerance: float
    sketched: bool = False  # compare sketches of the results, which are too large to send between processes


@dataclass(frozen=True)
class Case:
    """One row of a table. A case with no contenders has only its figures."""

    group: str  # its table, and its line of the summary
    name: str
    contenders: Sequence[Contender] = ()  # peers first, so that those far behind the first can be cut off
    check: Check | None = None
    figures: "Callable[[Race], Figures] | None" = None  # measures what is not a time, after the race
    tags: tuple[str, ...] = ()  # further lines of the summary that it counts towards


@dataclass(frozen=True)
class Options:
    """What the command line can set for every suite."""

    threads: int = 2
    rounds: int | None = None  # by default the suite's
    pattern: str = ""
    contenders: Sequence[str] = ()  # by default all
    against: Path | None = None
    seeds: range = range(10_500, 11_000)

    def wants(self, group: str, name: str) -> bool:
        return re.search(self.pattern, f"{group}: {name}") is not None


@dataclass(frozen=True)
class Suite:
    about: str
    # The "module:function" in benchmarks/suites that yields its cases. Only a run imports it, with its libraries.
    source: str
    rounds: int = 7
    turn_seconds: float = 0.04  # a shorter call is repeated for this long in each round
    timeout_seconds: float = 300  # for any one request to a process
    environment: Mapping[str, str] = field(default_factory=lambda: KEEP_FREED_MEMORY)
    sets_threads: bool = True  # or else its processes are only kept to that many cores
    fresh_processes: bool = False  # for each case, since the default allocator remembers what came before
    in_this_process: bool = False  # for work on a GPU, whose results are compared there
    in_all: bool = True

    def load(self) -> Callable[[Options], Iterable[Case]]:
        cases: Callable[[Options], Iterable[Case]] = pkgutil.resolve_name(f"benchmarks.suites.{self.source}")
        return cases
