"""Each operation on a layer, in each library. A library's module is imported only in its own process, and provides:

- `start(threads)`, which sets the library up;
- one function per operation, `(problem, layer, operands) -> TimedCall`, which returns None where the library has no
  sensible way to do it. The call exports NumPy arrays in the problem's layout, with filters as
  [C_out, C_in / groups, *kernel]. Results on a GPU stay there, as the library's own arrays.
"""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import Problem

MOMENTUM = 0.9
EPSILON = 1e-5


def call_of(library: ModuleType, problem: Problem, operands: Mapping[str, Any], function: str = "") -> TimedCall:
    """By default, the function is the one that is named after the operation."""
    call: TimedCall = getattr(library, function or problem.operation)(problem, problem.layer, operands)
    return call


def started(library: str) -> ModuleType:
    module = importlib.import_module(f"benchmarks.contenders.with_{library.replace('.', '_')}")
    module.start(core_count())
    return module


def prepare(library: str, problem: Problem, function: str = "") -> TimedCall | None:
    """The library's call on the problem's seeded operands."""
    return call_of(started(library), problem, make_operands(problem), function)
