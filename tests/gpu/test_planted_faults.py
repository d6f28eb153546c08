"""The emulator notices faults that are planted in the real kernels."""

import shutil

import pytest

from support.gpu_cases import SMALL_CASES, sum_far_apart

# The file, its text, the faulty text, the case that then fails, and what the failure says.
FAULTS = {
    "write one past the end": (
        "tile_store.cuh",
        "column < tile.columns && rows",
        "column <= tile.columns && rows",
        "fma",
        "outside|out-of-bounds",
    ),
    "read one past the end": (
        "slices.cu",
        "entry >= axis.selected",
        "entry > axis.selected",
        "slices",
        "out-of-bounds",
    ),
    "read one past a row": (
        "gather.cuh",
        "p.axis[2].source_length)",
        "p.axis[2].source_length + 1)",
        "fma",
        "out-of-bounds",
    ),
    "shared memory one short": (
        "transpose.cu",
        "[loaded.along] =",
        "[loaded.along + 2] =",
        "columns",
        "race|out-of-bounds",
    ),
    "no barrier before reading": (
        "conv_fma.cu",
        "__syncthreads();\n            if (depth + SLAB",
        "if (depth + SLAB",
        "fma",
        "race",
    ),
    "no barrier before overwriting": (
        "conv_fma.cu",
        "__syncthreads();\n            if (!FOR_FILTER",
        "if (!FOR_FILTER",
        "fma",
        "race",
    ),
    "no barrier in a reduction": (
        "sweep.cuh",
        "half /= 2) {\n                __syncthreads();",
        "half /= 2) {",
        "prelu",
        "race",
    ),
    "a shuffle without its neighbour": (
        "unit.cu",
        "} else if (p.mask) {\n        constexpr",
        "} else if (p.mask && first % 8 == 0) {\n        constexpr",
        "batch norm",
        "neighbour",
    ),
    "no wait for a copy": (
        "conv_mma.cu",
        "wait_for_copies<STAGES - 2>",
        "wait_for_copies<STAGES - 1>",
        "mma",
        "wrong|race",
    ),
    "no wait for a row": (
        "stencil_rows.cuh",
        "wait_for_copies<STAGES - 2>",
        "wait_for_copies<STAGES - 1>",
        "wide stencil",
        "wrong|race",
    ),
    "another swizzle": ("slab.cuh", "line % 8 * EIGHT", "line % 4 * EIGHT", "wide mma", "wrong"),
    "panels too close": ("slab.cuh", "unsigned(PANEL_STEP << 16)", "unsigned(LINES_STEP << 16)", "wide mma", "wrong"),
    "misaligned pack": (
        "conv_mma.cu",
        "first_channel + (along < tile.columns ? along : 0)",
        "first_channel + 4",
        "mma",
        "misaligned",
    ),
}


@pytest.fixture
def plant(emulator, monkeypatch, tmp_path):
    from convgrad._gpu.runtime import compiler
    from convgrad._gpu.runtime.device import open_device

    def planted(file, text, faulty):
        original = (compiler.SOURCES / file).read_text()
        assert original.count(text) == 1
        sources = shutil.copytree(compiler.SOURCES, tmp_path / "sources")
        (sources / file).write_text(original.replace(text, faulty))
        monkeypatch.setattr(compiler, "SOURCES", sources)
        monkeypatch.setattr(open_device(), "_modules", {})

    return planted


@pytest.mark.parametrize("name", FAULTS)
def test_the_tests_catch(mirrored, plant, name):
    *fault, case, message = FAULTS[name]
    plant(*fault)
    with pytest.raises(Exception, match=message):
        SMALL_CASES[case]()


def test_the_tests_catch_an_offset_held_in_32_bits(plant):
    plant("indices.cuh", "position * axis[at].step[array]", "(int)position * (int)axis[at].step[array]")
    with pytest.raises(Exception, match="signed overflow"):
        sum_far_apart()
