"""The peak memory of one call beyond its operands, results and saved state."""

import ctypes
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.contenders import Form, Forms
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import Case

Builder = Callable[[Case, Operands], Forms]


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def peak_growth(run: Callable[[], object]) -> int:
    """How far this process's resident memory rises during the call."""
    ctypes.CDLL(None).malloc_trim(0)  # or it could hide in freed pages that are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


def _measure(case: Case, build: Builder, answer: Connection) -> None:
    operands = make_operands(case)
    made: list[tuple[Form, object]] = []
    growth = peak_growth(lambda: made.extend((form, form.run()) for form in build(case, operands).values()))
    ((form, results),) = made
    answer.send(max(growth - form.kept_bytes - sum(array.nbytes for array in form.export(results)), 0))


def peak_extra_bytes(case: Case, build: Builder) -> int:
    """Forks, so that scratch kept from an earlier call cannot go uncounted. This process must make no call itself."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure, args=(case, build, sender))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError(f"the measuring process ended with status {child.exitcode}")
    return int(receiver.recv())
