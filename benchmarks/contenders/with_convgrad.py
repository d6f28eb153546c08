"""convgrad's public calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import convgrad
from benchmarks.contenders import EPSILON, MOMENTUM
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Columns, Conv, Norm, Prelu, Slice, Unit
from benchmarks.workloads.operands import Array, Operands, norm_operands
from benchmarks.workloads.problems import Problem


def start(threads: int) -> None:
    convgrad.set_num_threads(threads)


def conv_options(problem: Problem, layer: Conv) -> dict[str, Any]:
    geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
    return geometry | {"layout": problem.layout}


def one_pass(result: str, operands: Operands, options: dict[str, Any]) -> TimedCall:
    """The call that makes "y", "dx" or "dw" alone."""
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    if result == "y":
        return _call(convgrad.conv, x, w, **options)
    return _call(convgrad.conv_grad, x, w, dy, wrt=result[1:], **options)


def _call(function: Callable[..., Any], *arguments: object, **options: object) -> TimedCall:
    return TimedCall(partial(function, *arguments, **options))


def _without_saved(results: tuple[Array, object]) -> list[Array]:
    return [results[0]]


def conv(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    return _call(
        convgrad.conv, operands["x"], operands["w"], algorithm=problem.algorithm, **conv_options(problem, layer)
    )


def conv_grad(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    return _call(convgrad.conv_grad, x, w, dy, algorithm=problem.algorithm, **conv_options(problem, layer))


def _batch_norm(operands: Operands) -> convgrad.BatchNorm:
    scale = operands["scale"]
    running = convgrad.BatchNorm.identity(scale.size, device="cpu" if isinstance(scale, np.ndarray) else "cuda")
    return convgrad.BatchNorm(scale, operands["bias"], running.mean, running.var)


def normalize(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    run = partial(convgrad.normalize, operands["x"], _batch_norm(operands), act="relu", layout=problem.layout)
    return TimedCall(run, _without_saved)


def norm_and_dy(norm: Norm, layout: str) -> tuple[Callable[[], tuple[Array, Any]], Array]:
    """The forward call, and the gradient of its result."""
    (x, dy), bn = norm_operands(norm, layout), convgrad.BatchNorm.identity(norm.x[1])
    parameters = convgrad.GroupNorm(bn.scale, bn.bias, norm.groups) if norm.groups else bn
    return partial(convgrad.normalize, x, parameters, act=norm.act), dy


def _unit_forward(problem: Problem, layer: Unit, operands: Operands) -> Callable[[], Any]:
    options = conv_options(problem, layer) | {"z": operands.get("z"), "momentum": MOMENTUM, "eps": EPSILON}
    return partial(convgrad.resnet_unit, operands["x"], operands["w"], _batch_norm(operands), **options)


def resnet_unit(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    return TimedCall(_unit_forward(problem, layer, operands), _without_saved)


def resnet_unit_grad(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    y, saved = _unit_forward(problem, layer, operands)()
    backward = partial(convgrad.resnet_unit_grad, saved, operands["dy"])
    # The call holds on to y, as a network's next layer would, so that Problem.saved_bytes is true at the peak.
    return TimedCall(lambda: (backward(), y)[0])


def vol2col(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    options = {"stride": layer.stride, "padding": layer.padding, "layout": problem.layout}
    return _call(convgrad.vol2col, operands["x"], layer.kernel, **options)


def col2vol(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    options = {"stride": layer.stride, "padding": layer.padding, "layout": problem.layout}
    return _call(convgrad.col2vol, operands["col"], layer.x[1:], **options)


def prelu_grad(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    return _call(convgrad.prelu_grad, operands["x"], operands["alpha"], operands["dy"], layout=problem.layout)


def slice_grad(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    return _call(convgrad.slice_grad, operands["dy"], layer.x, layer.index)
