"""The cost of a border: each padding mode against zeros."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import convgrad
from benchmarks.contenders.with_convgrad import conv_options
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.layers import CONVS, Conv
from benchmarks.workloads.operands import Array, uniform_noise
from benchmarks.workloads.problems import LAYOUTS, Problem, problems_of

MODES = ("reflect", "symmetric", "edge", "wrap")
FILTERS = (
    Conv("grey 3x3", "other", (1, 1, 2048, 2048), (1, 1, 3, 3), padding=1),
    Conv("grey 31x31", "other", (1, 1, 2048, 2048), (1, 1, 31, 31), padding=15),
    Conv("volume", "other", (1, 1, 64, 256, 256), (1, 1, 15, 31, 31), padding=(7, 15, 15)),
)
LAYERS = ("resnet_56", "resnet_14", "resnet_down", "unet3d_48", "mobilenet_dw")


def _operands(problem: Problem) -> list[Array]:
    """x and w, and for a gradient dy."""
    return [uniform_noise(*shape) for shape in problem.operand_shapes().values()]


def _prepare(problem: Problem, layer: Conv, mode: str) -> TimedCall:
    operation = getattr(convgrad, problem.operation)
    return TimedCall(partial(operation, *_operands(problem), padding_mode=mode, **conv_options(problem, layer)))


def _prepare_reference(problem: Problem, layer: Conv, mode: Any) -> TimedCall:
    """NumPy pads the image, and the gradient of each added cell goes back to the cell that it copied."""
    x, *others = _operands(problem)
    margins = [(0, 0), *((side, side) for side in layer.paddings)]
    margins.insert(len(margins) if problem.channels_last else 1, (0, 0))  # the channels'
    operation, options = getattr(convgrad, problem.operation), conv_options(problem, layer) | {"padding": 0}

    def run() -> Any:
        results = operation(np.pad(x, margins, mode), *others, **options)
        if problem.operation == "conv":
            return results
        padded_dx, dw = results
        sources = np.pad(np.arange(1, x.size + 1).reshape(x.shape), margins, mode)  # 0 stands for a cell of zeros
        return np.bincount(sources.ravel(), padded_dx.ravel(), x.size + 1)[1:].astype(x.dtype), dw

    return TimedCall(run)


def _contender(problem: Problem, mode: str) -> Contender:
    assert isinstance(problem.layer, Conv)
    reference = Contender(f"np.pad, {mode}", partial(_prepare_reference, problem, problem.layer, mode), "baseline")
    check = Check([reference], relative_norm, problem.tolerance, sketched=True)
    prepare = partial(_prepare, problem, problem.layer, mode)
    if mode == "constant":
        return Contender("zeros", prepare, "baseline", check=check)
    return Contender(mode, prepare, rivals=("zeros",), check=check)


def cases(options: Options) -> Iterator[Case]:
    layers = [layer for layer in CONVS if layer.name in LAYERS]
    for operation in ("conv", "conv_grad"):
        for problem in problems_of(operation, FILTERS, layouts=LAYOUTS[:1]) + problems_of(operation, layers):
            yield Case(operation, problem.name, [_contender(problem, mode) for mode in ("constant", *MODES)])
