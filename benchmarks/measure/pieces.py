"""Compares the pieces of work in convgrad's plan with those that a real call executes."""

from collections.abc import Callable
from functools import partial

from convgrad.ops.explain import _plans

import convgrad
from benchmarks.cases import Case
from benchmarks.contenders.with_convgrad import conv_options
from benchmarks.layers import Conv
from benchmarks.operands import make_operands
from benchmarks.results import Pieces
from convgrad._cpu.team import pieces_run


def count_pieces(case: Case, threads: int) -> list[Pieces]:
    assert isinstance(case.layer, Conv)
    operands, options = make_operands(case), conv_options(case, case.layer)
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    calls: dict[str, Callable[[], object]] = {
        "forward": partial(convgrad.conv, x, w, **options),
        "x": partial(convgrad.conv_grad, x, w, dy, wrt="x", **options),
        "w": partial(convgrad.conv_grad, x, w, dy, wrt="w", **options),
    }
    counts = []
    with convgrad.threads(threads):
        plans = _plans(x, w, **options)
        for name, call in calls.items():
            call()
            steps = [plan for plan in plans if plan["pass"] == name]
            algorithm = ", ".join(dict.fromkeys(str(step["algorithm"]) for step in steps))
            counts.append(Pieces(name, algorithm, sum(step["pieces"] for step in steps), pieces_run()))
    return counts
