"""Counts and times the calls that an adapter was offered: those that it took, and those that it left, with why."""

import os
import threading
import time
from typing import NamedTuple, Self

Shapes = tuple[tuple[int, ...], ...]


class Entry(NamedTuple):
    """The calls of one operator on one set of shapes that ran in the same place, for the same reason."""

    operator: str
    shapes: Shapes
    reason: str | None
    """Why they were left to the framework. None if they ran on convgrad."""
    calls: int
    seconds: float
    """In all, less that of any listed calls that they made."""


class _ThreadTotal(threading.local):
    seconds = 0.0  # that this thread's listed calls have taken so far


class Recorder:
    """An adapter has one. It passes each call on to the reports that are open, whichever thread opened them."""

    def __init__(self, framework: str) -> None:
        self.framework = framework  # its name in a printed report
        self.open_reports: list[Report] = []  # while this is empty, an adapter need not time anything
        self.lock, self.thread_total = threading.Lock(), _ThreadTotal()
        lock = self.lock
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def open(self, report: "Report") -> None:
        self.collect()
        self.open_reports.append(report)

    def close(self, report: "Report") -> None:
        self.collect()
        self.open_reports.remove(report)

    def collect(self) -> None:
        """An adapter whose kernels keep count by themselves overrides this, to `add` what they have counted."""

    def add(self, entry: Entry) -> None:
        """It may stand for many calls, as when kernels in C have kept count."""
        key = entry.operator, entry.shapes, entry.reason
        with self.lock:
            for report in tuple(self.open_reports):
                calls, seconds = report._totals.get(key, (0, 0.0))
                report._totals[key] = calls + entry.calls, seconds + entry.seconds


class Stopwatch:
    """Times one call from now on, less the listed calls that it makes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._total_at_start = recorder, recorder.thread_total.seconds
        self._start = time.perf_counter()

    @property
    def saw_listed_calls(self) -> bool:
        return self._recorder.thread_total.seconds != self._total_at_start

    def record(self, operator: str, shapes: Shapes, reason: str | None) -> None:
        seconds, total = time.perf_counter() - self._start, self._recorder.thread_total
        nested_seconds = total.seconds - self._total_at_start
        total.seconds = self._total_at_start + seconds
        self._recorder.add(Entry(operator, shapes, reason, calls=1, seconds=seconds - nested_seconds))


class Report:
    """What an adapter's `report` returns. It collects within a ``with`` block, and ``print`` shows it as a table."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._totals: dict[tuple[str, Shapes, str | None], tuple[int, float]] = {}

    def __enter__(self) -> Self:
        self._recorder.open(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._recorder.close(self)

    @property
    def entries(self) -> list[Entry]:
        """The longest first."""
        self._recorder.collect()
        with self._recorder.lock:
            entries = [Entry(*key, *totals) for key, totals in self._totals.items()]
        return sorted(entries, key=lambda entry: -entry.seconds)

    def __str__(self) -> str:
        entries, lines = self.entries, []
        for title, is_left in ("On convgrad", False), (f"Left to {self._recorder.framework}", True):
            chosen = [entry for entry in entries if (entry.reason is not None) == is_left]
            calls, seconds = sum(entry.calls for entry in chosen), sum(entry.seconds for entry in chosen)
            lines.append(f"{title}: {calls} call{'s' * (calls != 1)}, {1e3 * seconds:.2f} ms")
            for entry in chosen:
                shapes = " ".join(str(list(shape)) for shape in entry.shapes)
                line = f"{entry.calls:7} {1e3 * entry.seconds:10.2f} ms  {entry.operator}  {shapes}"
                lines.append(f"{line}: {entry.reason}" if is_left else line)
        return "\n".join(lines)
