"""convgrad's public calls."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

import convgrad
from benchmarks.contenders import EPSILON, MOMENTUM, Form, Forms
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice, Unit
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Case


def start(threads: int) -> str:
    convgrad.set_num_threads(threads)
    return str(convgrad.__version__)


def conv_options(case: Case, layer: Conv) -> dict[str, Any]:
    geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
    return geometry | {"layout": case.layout}


def _export(results: Array | tuple[Array, ...]) -> list[Array]:
    return list(results) if isinstance(results, tuple) else [results]


def _call(function: Callable[..., Any], *arguments: object, **options: object) -> Forms:
    return {"call": Form(partial(function, *arguments, **options), _export)}


def conv(case: Case, layer: Conv, operands: Operands) -> Forms:
    return _call(convgrad.conv, operands["x"], operands["w"], algorithm=case.algorithm, **conv_options(case, layer))


def conv_grad(case: Case, layer: Conv, operands: Operands) -> Forms:
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    return _call(convgrad.conv_grad, x, w, dy, wrt=case.wrt, algorithm=case.algorithm, **conv_options(case, layer))


def _batch_norm(operands: Operands) -> convgrad.BatchNorm:
    scale = operands["scale"]
    running = convgrad.BatchNorm.identity(scale.size, device="cpu" if isinstance(scale, np.ndarray) else "cuda")
    return convgrad.BatchNorm(scale, operands["bias"], running.mean, running.var)


def normalize(case: Case, layer: Prelu, operands: Operands) -> Forms:
    run = partial(convgrad.normalize, operands["x"], _batch_norm(operands), act="relu", layout=case.layout)
    return {"call": Form(run, lambda results: _export(results[0]))}


def _unit_forward(case: Case, layer: Unit, operands: Operands) -> Callable[[], Any]:
    options = conv_options(case, layer) | {"z": operands.get("z"), "momentum": MOMENTUM, "eps": EPSILON}
    return partial(convgrad.resnet_unit, operands["x"], operands["w"], _batch_norm(operands), **options)


def _saved_bytes(layer: Unit, operands: Operands) -> int:
    outputs = prod(layer.y)
    return outputs * operands["x"].itemsize + outputs // 8


def resnet_unit(case: Case, layer: Unit, operands: Operands) -> Forms:
    kept = _saved_bytes(layer, operands)
    return {"call": Form(_unit_forward(case, layer, operands), lambda results: _export(results[0]), kept)}


def resnet_unit_grad(case: Case, layer: Unit, operands: Operands) -> Forms:
    y, saved = _unit_forward(case, layer, operands)()
    kept = _saved_bytes(layer, operands) + y.nbytes
    backward = partial(convgrad.resnet_unit_grad, saved, operands["dy"])
    # The form holds on to y, as a network's next layer would, so that kept_bytes is true at the peak.
    return {"call": Form(lambda: (backward(), y)[0], _export, kept)}


def vol2col(case: Case, layer: Columns, operands: Operands) -> Forms:
    options = {"stride": layer.stride, "padding": layer.padding, "layout": case.layout}
    return _call(convgrad.vol2col, operands["x"], layer.kernel, **options)


def col2vol(case: Case, layer: Columns, operands: Operands) -> Forms:
    options = {"stride": layer.stride, "padding": layer.padding, "layout": case.layout}
    return _call(convgrad.col2vol, operands["col"], layer.x[1:], **options)


def prelu_grad(case: Case, layer: Prelu, operands: Operands) -> Forms:
    return _call(convgrad.prelu_grad, operands["x"], operands["alpha"], operands["dy"], layout=case.layout)


def slice_grad(case: Case, layer: Slice, operands: Operands) -> Forms:
    return _call(convgrad.slice_grad, operands["dy"], layer.x, layer.index)
