"""The suites: which cases each one runs, and against whom."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.measure.results import COMPILED, PEERS
from benchmarks.workloads.held_out import HELD_OUT
from benchmarks.workloads.layers import COLUMNS, CONVS, PRELUS, SLICES, TINY, UNITS, Conv, Layer, Slice
from benchmarks.workloads.problems import LAYOUTS, Case

COMPUTE_BOUND_FLOPS_PER_BYTE = 50
PLANNED_THREADS = 64


@dataclass(frozen=True)
class Suite:
    name: str
    about: str
    cases: list[Case]
    peers: tuple[str, ...] = ()
    avx2: bool = False


def _cases(operations: str, layers: Iterable[Layer], dtype: str = "float32") -> list[Case]:
    layers = list(layers)
    return [
        Case(operation, layer, layout, dtype)
        for operation in operations.split()
        for layer in layers
        for layout in (LAYOUTS[:1] if isinstance(layer, Slice) else LAYOUTS)  # a slice knows no channels
    ]


def _at_batch_1(layers: Iterable[Conv]) -> list[Conv]:
    return [replace(layer, name=f"{layer.name}/batch_1", x=(1, *layer.x[1:])) for layer in layers]


def _to_grow(layers: Iterable[Layer], how: str, names: str) -> list[Layer]:
    return [replace(layer, name=f"{layer.name}/{how}") for layer in layers if layer.name in names.split()]


def tenfold(case: Case) -> Case:
    """A case of the scaling suite with ten times the batch, or ten times the first spatial axis."""
    layer = case.layer
    axis = 0 if layer.name.endswith("/batch") else len(layer.x) - (layer.rank if isinstance(layer, Conv) else 3)
    layer = replace(layer, x=(*layer.x[:axis], 10 * layer.x[axis], *layer.x[axis + 1 :]))
    if isinstance(layer, Slice):
        layer = replace(layer, bounds=((0, layer.x[0]), *layer.bounds[1:]))
    return replace(case, layer=layer)


def _main_cases() -> list[Case]:
    return (
        _cases("conv_grad conv", CONVS)
        + _cases("resnet_unit resnet_unit_grad", UNITS)
        + _cases("vol2col col2vol", COLUMNS)
        + _cases("prelu_grad", PRELUS)
        + _cases("slice_grad", SLICES)
    )


def _thread_cases() -> list[Case]:
    cases = [Case("conv_grad", layer) for layer in CONVS]
    names = {case.layer.name for case in cases if case.flops >= COMPUTE_BOUND_FLOPS_PER_BYTE * case.moved_bytes}
    layers = [layer for layer in CONVS if layer.name in names]
    return _cases("conv_grad conv", layers + _at_batch_1(layers))


def _scaling_cases() -> list[Case]:
    """One layer of each sort, since each costs eleven times its time in the main race."""
    by_batch = _to_grow(CONVS, "batch", "resnet_56 resnet_14 resnet_down resnet_reduce mobilenet_dw")
    by_volume = _to_grow(CONVS, "volume", "resnet_stem unet3d_16 unet3d_down")
    return (
        _cases("conv_grad", by_batch + by_volume)
        + _cases("resnet_unit_grad", _to_grow(UNITS, "batch", "basic_14"))
        + _cases("vol2col col2vol", _to_grow(COLUMNS, "volume", "k3_stride2"))
        + _cases("prelu_grad", _to_grow(PRELUS, "batch", "face"))
        + _cases("slice_grad", _to_grow(SLICES, "batch", "crop"))
    )


_ALL = (
    Suite("main", "every operation in float32", _main_cases(), (*PEERS, COMPILED)),
    Suite("float64", "conv_grad in float64", _cases("conv_grad", CONVS, "float64"), ("torch",)),
    Suite("bfloat16", "conv_grad in bfloat16", _cases("conv_grad", CONVS, "bfloat16"), ("torch",)),
    Suite("avx2", "conv_grad with AVX2 forced on both sides", _cases("conv_grad", CONVS), ("torch",), avx2=True),
    Suite("tiny", "the cost of a call", _cases("conv_grad", [TINY]), ("torch",)),
    Suite("threads", "all threads against one, on compute-bound layers", _thread_cases()),
    Suite("pieces", f"pieces of work for {PLANNED_THREADS} threads", _cases("conv_grad", _at_batch_1(CONVS))),
    Suite("scaling", "ten times the batch or the volume", _scaling_cases()),
    Suite("held_out", "conv and conv_grad on layers kept out of the tuning", _cases("conv_grad conv", HELD_OUT), PEERS),
)
SUITES = {suite.name: suite for suite in _ALL}
