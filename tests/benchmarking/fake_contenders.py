"""Contenders that need no library. Their times are made up, so nothing here depends on the machine's speed."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure.checks import relative_norm
from benchmarks.measure.suite import Case, Check, Contender, TimedCall

RIGHT = (1.0, 2.0, 3.0)


def prepare(seconds=(1.0,), result=RIGHT, log=None):
    """Its turns take these seconds, the last again and again. Each adds the first of them to the list `log`."""
    remaining = list(seconds)

    def timer(run):
        if log is not None:
            log.append(seconds[0])
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    return TimedCall(lambda: np.array(result), timer=timer, inspect=os.getpid)


def contender(name, role="convgrad", rivals=(), form="", **settings):
    return Contender(name, partial(prepare, **settings), role, rivals, form)


def case_of(*contenders, references=None):
    return Case("group", "case", contenders, Check(references or [contender("reference")], relative_norm, 1e-3))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    return TimedCall(partial(time.sleep, 600))


def state_of(pid):
    """The kernel's letter for it: R for running, S for sleeping, T for stopped."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def settings():
    return len(os.sched_getaffinity(0)), os.environ.get("OMP_NUM_THREADS"), os.environ.get("MALLOC_MMAP_MAX_")
