"""What skipping zeros gains on single layers, over the dense sum of the same build."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from statistics import NormalDist

from benchmarks.contenders.with_convgrad import conv_options, one_pass
from benchmarks.measure.checks import largest_error
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.layers import RESNET_50_DIRECT, Conv
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import LAYOUTS, Problem
from convgrad._cpu.conv import skipping

SHARES = (0, 0.2, 0.35, 0.5, 0.7)  # the gain begins near 0.35


@lru_cache(1)  # for the next pass
def _rectified(problem: Problem, share: float) -> Operands:
    """Normal random operands, with 0 for that share of x and of dy, each by its own chance."""
    operands = make_operands(problem)
    for name in ("x", "dy") if share else ():
        operands[name][operands[name] < NormalDist().inv_cdf(share)] = 0
    return operands


def _prepare(layer: Conv, layout: str, result: str, share: float, skips: bool) -> TimedCall:
    skipping.force(None if skips else "neither")
    problem = Problem("conv_grad", layer, layout)
    return one_pass(result, _rectified(problem, share), conv_options(problem, layer))


def cases(options: Options) -> Iterator[Case]:
    for share, layer, layout, result in product(SHARES, RESNET_50_DIRECT, LAYOUTS, ("y", "dx", "dw")):
        prepare = partial(_prepare, layer, layout, result, share)
        dense = Contender("dense sum", partial(prepare, False), "baseline")
        ours = Contender("convgrad", partial(prepare, True), rivals=(dense.name,))
        group, channels = f"{share:.0%} of zeros", layout.removeprefix("channels_")
        tags = f"{group}, {result}", f"{group}, channels {channels}"
        same_values = Check([dense], largest_error, 0, sketched=True)
        yield Case(group, f"{layer.name}, {channels}, {result}", [dense, ours], same_values, tags=tags)
