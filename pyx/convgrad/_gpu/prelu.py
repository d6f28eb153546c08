"""Launches prelu.cu."""

from convgrad._gpu.runtime.arguments import PRELU
from convgrad._gpu.runtime.launches import Launches
from convgrad._gpu.runtime.views import Ints, View
from convgrad._gpu.sweep import sweep_over
from convgrad._gpu.totals import add_up
from convgrad._gpu.transpose import dense_copy


def prelu(
    launches: Launches,
    x: View,
    alpha: View,
    dy: View | None,
    result: View | None,
    dalpha: View | None,
    slot_steps: Ints,
    accumulate: bool,
) -> None:
    """`result` is y, or with `dy` it is dx. `slot_steps` lead from x's axes to alpha's entries in C order."""
    flat = alpha.reshaped((alpha.size,)) or dense_copy(launches, alpha).viewed((alpha.size,), (1,))
    sweep = sweep_over(launches, [x, dy, result], slot_steps, alpha.size, int(dalpha is not None))
    fields = dict(alpha=flat, x=x, dy=dy, result=result, accumulate=accumulate, sweep=sweep.fields)
    sweep.launch("prelu.cu", "prelu" if dy is None else "prelu_grad", PRELU, fields, 1)
    if dalpha is not None:
        add_up(launches, sweep.partial_sums(0, dalpha.shape), dalpha, accumulate)
