"""The calls that are raced and modelled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import convgrad
from benchmarks.contenders import Form, with_convgrad
from benchmarks.workloads.layers import COLUMNS, CONVS, PRELUS, SLICES, UNITS, Columns, Conv, Layer, Slice
from benchmarks.workloads.operands import Operands, make_operands
from benchmarks.workloads.problems import LAYOUTS, Case


@dataclass(frozen=True)
class Target:
    label: str
    cases: list[Case]
    ratio: float  # to PyTorch, as a geometric mean
    share_of_copy: float = 0


def _cases(operation: str, layers: Any, dtypes: str, layouts: tuple[str, ...] = LAYOUTS) -> list[Case]:
    return [Case(operation, layer, layout, dtype) for layer in layers for dtype in dtypes.split() for layout in layouts]


DEPTHWISE = [layer for layer in CONVS if layer.kind == "depthwise"]
DENSE = [layer for layer in CONVS if layer.kind != "depthwise"]
TARGETS = (
    Target("vol2col", _cases("vol2col", COLUMNS, "float32"), 1.0, 0.8),
    Target("col2vol", _cases("col2vol", COLUMNS, "float32"), 1.0, 0.8),
    Target("prelu_grad", _cases("prelu_grad", PRELUS, "float32"), 1.0, 0.8),
    Target("slice_grad", _cases("slice_grad", SLICES, "float32", LAYOUTS[:1]), 1.0, 0.8),
    Target("normalize", _cases("normalize", PRELUS, "float32"), 1.0, 0.8),
    Target("fused unit, forward", _cases("resnet_unit", UNITS, "float16", LAYOUTS[1:]), 1.2),
    Target("depthwise conv_grad", _cases("conv_grad", DEPTHWISE, "float32 float16"), 1.5),
    Target("dense conv_grad", _cases("conv_grad", DENSE, "float16", LAYOUTS[1:]), 0.6),
)


SHRINKING = {"w": 32, "dy": 32}  # of these operands' values, so that float16 sums stay in range


def type_of(case: Case, operand: str) -> str:
    return "float32" if operand in ("scale", "bias") else case.dtype


def operands_of(case: Case) -> Operands:
    """On the host."""
    operands = make_operands(case).items()
    return {name: (values / SHRINKING.get(name, 1)).astype(type_of(case, name)) for name, values in operands}


def on_the_gpu(case: Case, operands: Mapping[str, Any]) -> Form:
    """On arrays of convgrad's own, as a call on another library's also has to hold them."""
    on_device = {name: convgrad.cuda.to_device(array) for name, array in operands.items()}
    on_device |= {name: on_device[name].copy() for name, array in operands.items() if getattr(array, "is_cuda", False)}
    form: Form = getattr(with_convgrad, case.operation)(case, case.layer, on_device)["call"]
    return form


def shrunk(layer: Layer) -> Layer:
    if isinstance(layer, Slice):
        return replace(layer, x=(1, 2, *layer.x[2:]), bounds=((0, 1), (0, 2), *layer.bounds[2:]))
    if isinstance(layer, Columns):
        return replace(layer, x=(2, *[layer.kernel + layer.stride] * 3))
    return replace(layer, x=(2, layer.x[1], *[3 if isinstance(layer, Conv) else 8] * (len(layer.x) - 2)))
