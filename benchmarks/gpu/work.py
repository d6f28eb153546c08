"""The calls that are raced and modelled."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import convgrad
from benchmarks.contenders import call_of, with_convgrad
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import COLUMNS, CONVS, PRELUS, SLICES, UNITS, Columns, Conv, Layer, Slice
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import LAYOUTS, Problem, problems_of

DEPTHWISE = [layer for layer in CONVS if layer.kind == "depthwise"]
DENSE = [layer for layer in CONVS if layer.kind != "depthwise"]
GROUPS = {
    "vol2col": problems_of("vol2col", COLUMNS),
    "col2vol": problems_of("col2vol", COLUMNS),
    "prelu_grad": problems_of("prelu_grad", PRELUS),
    "slice_grad": problems_of("slice_grad", SLICES),
    "normalize": problems_of("normalize", PRELUS),
    "fused unit, forward": problems_of("resnet_unit", UNITS, "float16", LAYOUTS[1:]),
    "depthwise conv_grad": problems_of("conv_grad", DEPTHWISE) + problems_of("conv_grad", DEPTHWISE, "float16"),
    "dense conv_grad": problems_of("conv_grad", DENSE, "float16", LAYOUTS[1:]),
    "dense conv_grad, float32": problems_of("conv_grad", DENSE, "float32", LAYOUTS[:1]),
}

SHRINKING = {"w": 32, "dy": 32}  # of these operands' values, so that float16 sums stay in range


def name_of(problem: Problem) -> str:
    return f"{problem.name}, {problem.dtype}"


def type_of(problem: Problem, operand: str) -> str:
    return "float32" if operand in ("scale", "bias") else problem.dtype


def operands_of(problem: Problem) -> Operands:
    """On the host."""
    operands = make_operands(problem).items()
    return {name: (values / SHRINKING.get(name, 1)).astype(type_of(problem, name)) for name, values in operands}


def on_the_gpu(problem: Problem, operands: Mapping[str, Any]) -> TimedCall:
    """On arrays of convgrad's own, as a call on another library's also has to hold them."""
    on_device = {name: convgrad.cuda.to_device(array) for name, array in operands.items()}
    on_device |= {name: on_device[name].copy() for name, array in operands.items() if getattr(array, "is_cuda", False)}
    return call_of(with_convgrad, problem, on_device)


def shrunk(layer: Layer) -> Layer:
    if isinstance(layer, Slice):
        return replace(layer, x=(1, 2, *layer.x[2:]), bounds=((0, 1), (0, 2), *layer.bounds[2:]))
    if isinstance(layer, Columns):
        return replace(layer, x=(2, *[layer.kernel + layer.stride] * 3))
    return replace(layer, x=(2, layer.x[1], *[3 if isinstance(layer, Conv) else 8] * (len(layer.x) - 2)))
