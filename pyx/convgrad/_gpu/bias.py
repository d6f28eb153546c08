"""Launches bias.cu."""

from convgrad._gpu.runtime.arguments import BIAS_GRAD
from convgrad._gpu.runtime.launches import Launches
from convgrad._gpu.runtime.views import View
from convgrad._gpu.sweep import CHANNEL_SLOTS, sweep_over
from convgrad._gpu.totals import add_up


def bias_grad(launches: Launches, dy: View, dbias: View, accumulate: bool) -> None:
    sweep = sweep_over(launches, [dy], CHANNEL_SLOTS, dbias.size, sums=1)
    sweep.launch("bias.cu", "bias_grad", BIAS_GRAD, dict(dy=dy, sweep=sweep.fields), 1)
    add_up(launches, sweep.partial_sums(0, dbias.shape), dbias, accumulate)
