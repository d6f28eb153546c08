"""How the time of Winograd's and Fourier's methods depends on the data."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product

import ml_dtypes
import numpy as np

import convgrad
from benchmarks.measure.checks import relative_norm_where_finite
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.hostile import HOSTILE_DATA
from benchmarks.workloads.layers import CONVS, Conv, Shape
from benchmarks.workloads.operands import Operands
from benchmarks.workloads.problems import TOLERANCES

PASSES = ("y", "dx", "dw")
WIDE_LAYERS = [layer for layer in CONVS if layer.kind == "3x3"]
# Layers on which Winograd only just wins have the least room.
NARROW_LAYERS = [
    Conv("16 channels", "3x3", (16, 16, 56, 56), (16, 16, 3, 3), padding=1),
    Conv("signal", "3x3", (16, 128, 2000), (128, 128, 3), padding=1),
    Conv("5x5", "other", (16, 64, 28, 28), (64, 64, 5, 5), padding=2),
]
LONG_FILTERS = [
    Conv("11x11", "other", (1, 1, 1024, 1024), (1, 1, 11, 11), padding=5),
    Conv("15x15", "other", (1, 1, 1024, 1024), (1, 1, 15, 15), padding=7),
    Conv("31x31", "other", (1, 1, 1024, 1024), (1, 1, 31, 31), padding=15),
    Conv("7x7x7", "other", (1, 1, 64, 128, 128), (1, 1, 7, 7, 7), padding=3),
    Conv("255 taps", "other", (1, 1, 1_000_000), (1, 1, 255), padding=127),
    Conv("3 to 4 channels", "other", (1, 3, 256, 256), (4, 3, 31, 31), padding=15),
]


@lru_cache(1)  # for the next pass
def _drawn(shapes: tuple[Shape, ...], dtype: str = "float32", hostile_data: str | None = None) -> Operands:
    """Normal random x, w and dy of these shapes, or those made hostile."""
    rng, numpy_type = np.random.default_rng(0), ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    arrays = (rng.standard_normal(shape, np.float32).astype(numpy_type) for shape in shapes)
    operands = dict(zip(("x", "w", "dy"), arrays, strict=True))
    if hostile_data:
        HOSTILE_DATA[hostile_data](operands, np.random.default_rng(1))
    return operands


def _copied(operands: Operands) -> Operands:
    """So that they lie in the same kind of pages as the arrays that they are timed against."""
    return {name: array.copy() for name, array in operands.items()}


def _prepare(make_operands: Callable[[], Operands], result: str, algorithm: str) -> TimedCall:
    operands = make_operands()
    x, w, dy = operands["x"], operands["w"], operands["dy"]
    if result == "y":
        return TimedCall(partial(convgrad.conv, x, w, padding="same", algorithm=algorithm))
    return TimedCall(partial(convgrad.conv_grad, x, w, dy, wrt=result[1:], padding="same", algorithm=algorithm))


def _direct_sum(name: str, make_operands: Callable[[], Operands], result: str, dtype: str = "float32") -> Check:
    """A check against the direct sum, which treats all data alike."""
    direct = Contender(name, partial(_prepare, make_operands, result, "direct"), "baseline")
    return Check([direct], relative_norm_where_finite, TOLERANCES[dtype])


def recorded(options: Options) -> Iterator[Case]:
    from benchmarks.workloads import recordings  # loads PyTorch, which the contenders' processes should not

    networks: dict[str, Callable[[], list[Operands]]] = {
        "ResNet-50, training": partial(recordings.resnet50, training=True),
        "ResNet-50, frozen statistics": partial(recordings.resnet50, training=False),
        "segmentation": recordings.segmentation,
    }
    for network, record in networks.items():
        for (number, operands), result in product(enumerate(record()), PASSES):
            real, normal = partial(_copied, operands), partial(_drawn, tuple(a.shape for a in operands.values()))
            baseline = Contender(
                "normal data",
                partial(_prepare, normal, result, "auto"),
                "baseline",
                check=_direct_sum("direct on normal data", normal, result),
            )
            ours = Contender("convgrad", partial(_prepare, real, result, "auto"), rivals=(baseline.name,))
            check, tags = _direct_sum("direct", real, result), (f"{network}, all three",)
            yield Case(f"{network}, {result}", f"layer {number}", [ours, baseline], check, tags=tags)


def hostile(options: Options) -> Iterator[Case]:
    kinds = ("wide", WIDE_LAYERS, "bfloat16"), ("narrow", NARROW_LAYERS, "bfloat16"), ("long", LONG_FILTERS, "float64")
    for data, (kind, layers, second_type) in product(HOSTILE_DATA, kinds):
        for layer, dtype, result in product(layers, ("float32", second_type), PASSES):
            operands = partial(_drawn, (layer.x, layer.w, layer.y), dtype, data)
            ours = Contender("convgrad", partial(_prepare, operands, result, "auto"), rivals=("direct",))
            check = _direct_sum("direct", operands, result, dtype)
            group = f"{data}, {kind}, {'dw' if result == 'dw' else 'y and dx'}"
            yield Case(group, f"{layer.name} {dtype} {result}", [ours, *check.references], check)
