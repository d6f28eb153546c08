"""Compares the pieces of work in convgrad's plan with those that a real call executes."""

from collections.abc import Callable
from functools import partial

import convgrad
from benchmarks.contenders.with_convgrad import conv_options
from benchmarks.measure.results import Pieces
from benchmarks.workloads.layers import Conv
from benchmarks.workloads.operands import make_operands
from benchmarks.workloads.problems import Case
from convgrad._cpu.runtime.team import pieces_run
from convgrad.ops.explain import _plans


def count_pieces(case: Case, threads: int) -> list[Pieces]:
    assert isinstance(case.layer, Conv)
    operands, options = make_operands(case), conv_options(case, case.layer)
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    calls: list[tuple[str, Callable[[], object], tuple[str, ...]]] = [
        ("conv", partial(convgrad.conv, x, w, **options), ("y",)),
        ("conv_grad", partial(convgrad.conv_grad, x, w, dy, **options), ("dx", "dw")),
    ]
    counts = []
    with convgrad.threads(threads):
        # A dx that is made in dw's pass has no pieces of its own.
        plans = [plan for plan in _plans(x, w, **options) if not plan["with_dw"]]
        for name, call, passes in calls:
            call()
            executed = pieces_run()
            steps = [plan for plan in plans if plan["pass"] in passes]
            algorithm = ", ".join(dict.fromkeys(step["algorithm"] for step in steps))
            largest = max(step["largest"] for step in steps)
            counts.append(Pieces(name, algorithm, [step["pieces"] for step in steps], executed, largest))
    return counts
