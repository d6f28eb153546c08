"""The kernels' traffic on the benchmark's layers, as the emulator counts it. Nothing here is timed."""

from dataclasses import replace
from math import prod

import pytest

from benchmarks.workloads.cases import LAYOUTS, Case
from benchmarks.workloads.layers import COLUMNS, CONVS, PRELUS, SLICES, Columns, Slice

FIRST, LAST = LAYOUTS
LAYERS = {layer.name: layer for layer in CONVS}
MOVES = [
    *(Case(operation, layer) for operation in ("vol2col", "col2vol") for layer in COLUMNS),
    *(Case(operation, PRELUS[0], layout) for operation in ("prelu_grad", "normalize") for layout in LAYOUTS),
    *(Case("slice_grad", layer) for layer in SLICES),
]


@pytest.fixture
def counts(emulator):
    from benchmarks.gpu import counts

    return counts


def sampled(counts, case):
    case = replace(case, layer=counts.sample(case.layer))
    return case.layer, counts.count_call(case)


def test_the_counts_of_known_patterns(counts):
    def copy_of(index):
        (kernel,) = counts.count_call(Case("slice_grad", Slice("", (1, 1024), ((0, 1), index))))
        return kernel.loads, kernel.loaded_bytes, kernel.load_sectors, kernel.stored_bytes, kernel.store_sectors

    assert copy_of((0, 512)) == (128, 2048, 64, 4096, 128)
    # Off the packs, each of a thread's four loads touches every sector.
    assert copy_of((1, 128)) == (127, 508, 64, 4096, 128)
    # At stride 32 without the spare cells every read would be in one bank; at stride 64 with them, two in each.
    spread, paired = (counts.count_call(Case("vol2col", Columns("", (1, 8, 8, 32 * s), 8, s, 0)))[0] for s in (32, 64))
    assert (spread.conflicts, paired.conflicts) == (0, 8**3)


@pytest.mark.parametrize("case", MOVES, ids=lambda case: f"{case.operation} {case.layer.name} {case.layout}")
def test_moves_use_what_they_fetch_and_write_each_byte_once(counts, case):
    layer, kernels = sampled(counts, case)
    # A run of 32 floats that starts anywhere in a sector touches five.
    has_odd_rows = case.operation == "col2vol" and layer.col[-1] % 8
    assert counts.used_share(kernels) >= (0.78 if has_odd_rows else 0.85)
    result = 4 * prod(layer.col if case.operation == "vol2col" else layer.x)
    result += result // 32 if case.operation == "normalize" else 0
    sums = result // 100 if case.operation == "prelu_grad" else 0
    assert result <= max(kernel.stored_bytes for kernel in kernels) <= result + sums


@pytest.mark.parametrize("name", ["resnet_stem", "resnet_56", "resnet_down", "unet3d_down"])
def test_the_main_loop_of_the_tensor_cores(counts, name):
    layer = LAYERS[name]
    case = Case("conv_grad", replace(layer, x=(1, layer.x[1], *[min(n, 28) for n in layer.x[2:]])), LAST, "float16")
    products = [kernel for kernel in sampled(counts, case)[1] if kernel.kernel == "conv_mma"]
    assert len(products) == 2
    for kernel in products:
        assert kernel.main_loop_wavefronts > 0 == kernel.main_loop_conflicts
        assert kernel.registers_and_spills[1] == 0
        assert kernel.resident_warps >= 8


@pytest.mark.parametrize(
    ("name", "layout"), [("mobilenet_dw", FIRST), ("mobilenet_dw", LAST), ("mobilenet_dw_down", LAST)]
)
def test_depthwise_gradients_keep_their_window_in_registers(counts, name, layout):
    layer, kernels = sampled(counts, Case("conv_grad", LAYERS[name], layout))
    assert counts.total(kernels, "loads") <= 4 * prod(layer.y)
