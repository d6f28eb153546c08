"""The kernels' traffic on the benchmark's layers, as the emulator counts it. Nothing here is timed."""

from dataclasses import replace
from math import prod

import pytest

from benchmarks.workloads.layers import COLUMNS, CONVS, PRELUS, SLICES, Columns, Slice
from benchmarks.workloads.problems import LAYOUTS, Problem

FIRST, LAST = LAYOUTS
LAYERS = {layer.name: layer for layer in CONVS}
MOVES = [
    *(Problem(operation, layer) for operation in ("vol2col", "col2vol") for layer in COLUMNS),
    *(Problem(operation, PRELUS[0], layout) for operation in ("prelu_grad", "normalize") for layout in LAYOUTS),
    *(Problem("slice_grad", layer) for layer in SLICES),
]


@pytest.fixture
def counts(emulator):
    from benchmarks.gpu import counts

    return counts


def sampled(counts, problem):
    problem = replace(problem, layer=counts.sample(problem.layer))
    return problem.layer, counts.count_call(problem)


def test_the_counts_of_known_patterns(counts):
    def copy_of(index):
        (kernel,) = counts.count_call(Problem("slice_grad", Slice("", (1, 1024), ((0, 1), index))))
        return kernel.loads, kernel.loaded_bytes, kernel.load_sectors, kernel.stored_bytes, kernel.store_sectors

    assert copy_of((0, 512)) == (128, 2048, 64, 4096, 128)
    # Off the packs, each of a thread's four loads touches every sector.
    assert copy_of((1, 128)) == (127, 508, 64, 4096, 128)
    # At stride 32 without the spare cells every read would be in one bank; at stride 64 with them, two in each.
    spread, paired = (
        counts.count_call(Problem("vol2col", Columns("", (1, 8, 8, 32 * s), 8, s, 0)))[0] for s in (32, 64)
    )
    assert (spread.conflicts, paired.conflicts) == (0, 8**3)


@pytest.mark.parametrize(
    "problem", MOVES, ids=lambda problem: f"{problem.operation} {problem.layer.name} {problem.layout}"
)
def test_moves_use_what_they_fetch_and_write_each_byte_once(counts, problem):
    layer, kernels = sampled(counts, problem)
    # A run of 32 floats that starts anywhere in a sector touches five.
    has_odd_rows = problem.operation == "col2vol" and layer.col[-1] % 8
    # At stride 2 a load uses half of its sectors, and the next tap finds the rest in L1, which is not modelled.
    leaves_half = problem.operation == "vol2col" and layer.stride == 2
    assert counts.used_share(kernels) >= (0.78 if has_odd_rows else 0.85) / (2 if leaves_half else 1)
    result = 4 * prod(layer.col if problem.operation == "vol2col" else layer.x)
    result += result // 32 if problem.operation == "normalize" else 0
    sums = result // 100 if problem.operation == "prelu_grad" else 0
    assert result <= max(kernel.stored_bytes for kernel in kernels) <= result + sums


@pytest.mark.parametrize("name", ["resnet_stem", "resnet_56", "resnet_down", "unet3d_down"])
def test_the_main_loop_of_the_tensor_cores(counts, tensor_instructions, name):
    layer = LAYERS[name]
    problem = Problem(
        "conv_grad", replace(layer, x=(1, layer.x[1], *[min(n, 28) for n in layer.x[2:]])), LAST, "float16"
    )
    products = [kernel for kernel in sampled(counts, problem)[1] if kernel.kernel == "conv_mma"]
    assert len(products) == 2
    for kernel in products:
        assert kernel.main_loop_wavefronts > 0 == kernel.main_loop_conflicts
        assert kernel.assembly.spilled_bytes == 0
        assert kernel.resident_warps >= 8


@pytest.mark.parametrize(
    ("name", "layout"), [("mobilenet_dw", FIRST), ("mobilenet_dw", LAST), ("mobilenet_dw_down", LAST)]
)
def test_depthwise_gradients_keep_their_window_in_registers(counts, name, layout):
    layer, kernels = sampled(counts, Problem("conv_grad", LAYERS[name], layout))
    assert counts.total(kernels, "loads") <= 4 * prod(layer.y)


def listing(*lines):
    return "\n".join(line if line.endswith(":") else f"        /*0000*/    {line} ;" for line in lines)


def in_a_loop(*lines):
    return listing(".L_x_1:", *lines, "@P0 BRA `(.L_x_1)")


LOAD = "LDG.E.128 R{}, desc[UR4][R2.64]"
COPY = "LDGSTS.E.BYPASS.128 [R9], desc[UR4][R2.64], P1", "LDGDEPBAR"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (in_a_loop(LOAD.format(4), "FADD R20, R7, R20", LOAD.format(8), "FADD R20, R8, R20"), 16),
        (in_a_loop(LOAD.format(4), "@P1 LDG.E.U16 R8, desc[UR4][R2.64]", "STS [R1], R8"), 18),
        (in_a_loop(LOAD.format(4), "MOV R20, R8", LOAD.format(8), "MOV R20, R4"), 32),
        (in_a_loop(*COPY, "DEPBAR.LE SB0, 0x2"), 48),
        (in_a_loop(LOAD.format(4), LOAD.format(8), ".L_x_2:", "LDG.E R12, desc[UR4][R2.64]", "BRA `(.L_x_2)"), 4),
        (listing(LOAD.format(4)), 0),
    ],
    ids=["one by one", "together", "overlapping", "copies", "inner loop", "no loop"],
)
def test_the_bytes_in_flight_of_known_loops(counts, code, expected):
    from benchmarks.gpu.assembly import bytes_in_flight

    assert bytes_in_flight(code) == expected


@pytest.mark.parametrize(
    ("problem", "name"),
    [
        (Problem("normalize", PRELUS[1]), "measure_slots"),
        (Problem("normalize", PRELUS[1], LAST, "float16"), "measure_slots"),
        (Problem("col2vol", COLUMNS[0]), "col2vol"),
        (Problem("vol2col", COLUMNS[2]), "staged_vol2col"),
        *(
            (Problem("conv_grad", LAYERS[name], layout, dtype), "stencil_sums")
            for name in ("mobilenet_dw", "mobilenet_dw_down", "convnext_dw7")
            for layout, dtype in ((FIRST, "float32"), (LAST, "float16"))
        ),
    ],
    ids=lambda value: getattr(getattr(value, "layer", None), "name", value),
)
def test_enough_loads_are_in_flight_for_an_h100(counts, problem, name):
    from benchmarks.gpu.work import shrunk

    kernels = counts.count_call(replace(problem, layer=shrunk(problem.layer)))
    (kernel,) = [kernel for kernel in kernels if kernel.kernel == name]
    assert kernel.bytes_in_flight >= 14 * 1024


def test_16_bit_depthwise_layers_load_16_bytes_at_a_time(counts):
    layer, (stencil, _) = sampled(counts, Problem("conv_grad", LAYERS["mobilenet_dw"], LAST, "float16"))
    assert stencil.loads <= prod(layer.y) / 2
