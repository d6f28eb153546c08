"""Carries the totals of every process to the one that prints the report.

Pools end their workers by a signal, and forked ones skip Python's handlers of exit. So a total is written as soon as it
changes. A journal is a file for one process and one framework, with a line of JSON for each total. The line is padded
with spaces, and rewritten in place.
"""

import atexit
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from convgrad._adapter.records import Comparison, Entry, Record, Totals
from convgrad._adapter.report import Report

_ROOM_TO_GROW = 160  # characters, for the numbers of a line
_RECORD_TYPES: dict[str, Callable[..., Record]] = {"Entry": Entry, "Comparison": Comparison}


class Process(NamedTuple):
    call_seconds: float
    seconds: float  # from its start to its end, or to its last call; without the time spent comparing


class Run(NamedTuple):
    """What one framework did, in all processes that made calls."""

    totals: Totals
    processes: list[Process]


class Journal:
    """Opens `report` for the rest of the process's life, and follows it."""

    def __init__(self, folder: Path, report: Report, start_time: float) -> None:
        self._folder, self._framework = folder, report.framework
        self._begin(start_time)
        report.listener = self._add
        report.__enter__()
        # Paddle's kernels keep their own count until it is collected, and a child must not inherit that.
        os.register_at_fork(before=report.collect, after_in_child=lambda: self._begin(time.monotonic()))
        atexit.register(self._end)
        atexit.register(report.collect)

    def _begin(self, start_time: float) -> None:
        self._path, self._start_time = self._folder / f"{self._framework}.{uuid.uuid4().hex}", start_time
        self._totals, self._length = Totals(), 0
        self._places: dict[object, tuple[int, int]] = {}  # the offset and the width of each total's line

    def _add(self, record: Record) -> None:
        began = time.monotonic()
        self._write(self._totals.add(record))
        self._start_time += time.monotonic() - began  # which keeps the writing out of the process's time

    def _end(self) -> None:
        """Brings the process's time up to date."""
        for entry in self._totals.entries[:1]:
            self._write(entry)

    def _write(self, total: Record) -> None:
        text = json.dumps([time.monotonic() - self._start_time, type(total).__name__, total])
        if total.key not in self._places:
            self._places[total.key] = self._length, len(text) + _ROOM_TO_GROW
            self._length += len(text) + _ROOM_TO_GROW + 1
        offset, width = self._places[total.key]
        # The file is opened each time, as a program may close descriptors that are not its own. A process that
        # outlives the first finds the folder gone.
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0) as file:
            os.pwrite(file.fileno(), f"{text:{width}}\n".encode(), offset)


def read_journals(folder: Path) -> dict[str, Run]:
    """By the name of each framework that made calls."""
    runs: dict[str, Run] = {}
    for path in sorted(folder.glob("*.*")):
        if not (lines := list(_read_lines(path))):  # as on a full disk
            continue
        times, records = zip(*lines, strict=True)
        run = runs.setdefault(path.stem, Run(Totals(), []))
        for record in records:
            run.totals.add(record)
        call_seconds = sum(record.seconds for record in records if isinstance(record, Entry))
        overhead = sum(record.overhead_seconds for record in records if isinstance(record, Comparison))
        # Calls on several threads at once can add up to more than the clock shows.
        run.processes.append(Process(call_seconds, max(max(times) - overhead, call_seconds)))
    return runs


def _read_lines(path: Path) -> Iterator[tuple[float, Record]]:
    for line in path.read_text("ascii").splitlines():
        with suppress(json.JSONDecodeError):  # a process that is still running may be writing it
            seconds, type_name, (operator, shapes, *others) = json.loads(line)
            yield seconds, _RECORD_TYPES[type_name](operator, tuple(map(tuple, shapes)), *others)
