"""Counts and times the calls that an adapter was offered: those that it took, and those that it left, with why."""

import os
import threading
import time
from collections.abc import Callable
from typing import Self

from convgrad._adapter.records import Comparison, Entry, Record, Shapes, Totals
from convgrad._adapter.report_text import comparison_table, comparison_totals, counted, name_of


class _ThreadState(threading.local):
    seconds = 0.0  # that this thread's listed calls have taken so far
    is_comparing = False  # its calls are then repeats, and not the program's


class Recorder:
    """An adapter has one. It passes each call on to the reports that are open, whichever thread opened them."""

    def __init__(self, framework: str) -> None:
        self.framework = framework  # its name in a printed report
        self.open_reports: list[Report] = []  # while this is empty, an adapter need not time anything
        self.this_thread = _ThreadState()
        self.lock = lock = threading.RLock()  # a handler of a signal may make a call while this is held
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def open(self, report: "Report") -> None:
        self.collect()
        self.open_reports.append(report)

    def close(self, report: "Report") -> None:
        self.collect()
        self.open_reports.remove(report)

    def collect(self) -> None:
        """An adapter whose kernels keep count by themselves overrides this, to `add` what they have counted."""

    def add(self, record: Record) -> None:
        """It may stand for many calls, as when kernels in C have kept count."""
        with self.lock:
            for report in tuple(self.open_reports):
                if report.compares or isinstance(record, Entry):
                    report._totals.add(record)
                    if report.listener:
                        report.listener(record)


class Stopwatch:
    """Times one call from now on, less the listed calls that it makes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._total_at_start = recorder, recorder.this_thread.seconds
        self._start = time.perf_counter()

    @property
    def saw_listed_calls(self) -> bool:
        return self._recorder.this_thread.seconds != self._total_at_start

    def record(self, operator: str, shapes: Shapes, reason: str | None) -> None:
        seconds, total = time.perf_counter() - self._start, self._recorder.this_thread
        nested_seconds = total.seconds - self._total_at_start
        total.seconds = self._total_at_start + seconds
        self._recorder.add(Entry(operator, shapes, reason, calls=1, seconds=seconds - nested_seconds))


class Report:
    """What an adapter's `report` returns. It collects within a ``with`` block, and ``print`` shows it as a table."""

    def __init__(self, recorder: Recorder, compares: bool = False) -> None:
        self._recorder, self._totals = recorder, Totals()
        self.framework, self.compares = recorder.framework, compares
        self.listener: Callable[[Record], None] | None = None  # is given each record as it is added

    def __enter__(self) -> Self:
        self._recorder.open(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._recorder.close(self)

    def collect(self) -> None:
        """Takes in what kernels have counted by themselves."""
        self._recorder.collect()

    @property
    def entries(self) -> list[Entry]:
        """The longest first."""
        self.collect()
        with self._recorder.lock:
            return self._totals.entries

    @property
    def comparisons(self) -> list[Comparison]:
        """The longest on the framework first. There are none unless the report compares."""
        with self._recorder.lock:
            return self._totals.comparisons

    def __repr__(self) -> str:
        """The table, which a notebook then shows for a cell that ends with the report."""
        entries, lines = self.entries, []
        for title, is_left in ("On convgrad", False), (f"Left to {self.framework}", True):
            chosen = [entry for entry in entries if (entry.reason is not None) == is_left]
            calls, seconds = sum(entry.calls for entry in chosen), sum(entry.seconds for entry in chosen)
            lines.append(f"{title}: {counted(calls, 'call')}, {1e3 * seconds:.2f} ms")
            for entry in chosen:
                line = f"{entry.calls:7} {1e3 * entry.seconds:10.2f} ms  {name_of(entry)}"
                lines.append(f"{line}: {entry.reason}" if is_left else line)
        if comparisons := self.comparisons:
            lines += [*comparison_table(comparisons, self.framework), *comparison_totals(comparisons, self.framework)]
        return "\n".join(lines)
