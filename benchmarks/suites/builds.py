"""`python -m benchmarks.suites.builds CHECKOUT`: another build's times against this one's, on the main suite."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType
from unittest.mock import patch

import convgrad
from benchmarks.contenders import with_convgrad
from benchmarks.measure.machine import processor_name
from benchmarks.measure.other_build import load_other_build
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import paired_seconds
from benchmarks.report.table import Table, short_layout, times
from benchmarks.suites.layers import SUITES
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import Case


def call_in(library: ModuleType, case: Case, operands: Operands) -> Callable[[], object]:
    library.set_num_threads(1)  # two OpenMP runtimes would spin on each other's cores
    with patch.object(with_convgrad, "convgrad", library):
        call: Callable[[], object] = getattr(with_convgrad, case.operation)(case, case.layer, operands)["call"].run
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a folder whose pyx/ holds a built convgrad, such as build/clang")
    parser.add_argument("--turns", type=int, default=9)
    given = parser.parse_args()
    keep_freed_memory()
    other, ratios = load_other_build(given.checkout), defaultdict[str, dict[str, float]](dict)
    for case in SUITES["main"].cases:
        operands = make_operands(case)
        own, others = paired_seconds(call_in(convgrad, case, operands), call_in(other, case, operands), given.turns)
        ratios[case.operation][f"{case.layer.name}, {short_layout(case.layout)}"] = others / own
    rows = []
    for operation, by_case in ratios.items():
        worst = max(by_case, key=by_case.__getitem__)
        rows.append([operation, worst, times(by_case[worst]), times(geometric_mean(by_case.values()))])
    header = ["operation", "its worst case", "time there", "geometric mean"]
    Table(f"Time of {given.checkout} against this build", header, rows, [f"{processor_name()}, 1 thread"]).show(True)


if __name__ == "__main__":
    main()
