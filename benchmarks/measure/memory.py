"""The peak memory of a call."""

import ctypes
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def peak_growth(run: Callable[[], object]) -> int:
    """How far this process's resident memory rises during the call, in bytes."""
    ctypes.CDLL(None).malloc_trim(0)  # or it could hide in freed pages that are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    run()
    return _status_bytes("VmHWM") - before


def in_a_fork(measure: Callable[[], int]) -> int:
    """So that scratch kept from an earlier call cannot go uncounted. This process must make no call itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(measure).result()
