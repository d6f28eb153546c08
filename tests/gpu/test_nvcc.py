"""The real nvcc compiles every kernel without a warning, and spills no register in the variants that are timed."""

import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

SOURCES = Path(__file__).resolve().parents[2] / "cuda_src"
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = (f"KIND={kind}" for kind in range(4))
FOUR_BYTES = "ITEM_BYTES=4 ITEM_ALIGNMENT=4"
ORDERS = "SOURCE_IS_PLANAR=0", "SOURCE_IS_PLANAR=1"
STAGINGS = "STAGED=0", "STAGED=1"
LARGE_STENCILS = "DEPTH_TAPS=1 SIDE=7", "DEPTH_TAPS=3 SIDE=3"
PASSES = "FOR_FILTER=0", "FOR_FILTER=1"


def variants(file, *choices):
    return [" ".join((file, *chosen)) for chosen in product(*choices)]


HOT = [
    *variants("vol2col.cu", [FOUR_BYTES]),
    *variants("col2vol.cu", [f"{FLOAT32} SUM=float"]),
    *variants("border.cu", [FOUR_BYTES, f"{FLOAT32} SUM=float"]),
    *variants("measure.cu", [f"{FLOAT16} WIDTH=8", f"{FLOAT32} WIDTH=4"]),
    *variants("stencil.cu", [f"{FLOAT16} WIDTH=2 DEPTH_TAPS=1 SIDE=3"], ["STRIDE=1", "STRIDE=2"], STAGINGS),
    *variants("stencil.cu", [f"{FLOAT32} WIDTH=2 DEPTH_TAPS=1 SIDE=3 STAGED=0"], ["STRIDE=1", "STRIDE=2"]),
    *variants("stencil.cu", [f"{FLOAT32} STAGED=0", f"{FLOAT16} STAGED=1"], ["WIDTH=1 STRIDE=1"], LARGE_STENCILS),
    *variants("slices.cu", [f"{FOUR_BYTES} WIDTH=4"]),
    *variants("transpose.cu", [FOUR_BYTES]),
    *variants("prelu.cu", [f"{FLOAT32} WIDTH=4", f"{FLOAT16} WIDTH=8"]),
    *variants("bias.cu", [f"{BFLOAT16} WIDTH=8"]),
    *variants("unit.cu", [f"{FLOAT16} WIDTH=8 BRANCHES=1", f"{FLOAT32} WIDTH=4 BRANCHES=2"], ["CURVED=0", "CURVED=1"]),
    *variants("unit.cu", [f"{FLOAT32} WIDTH=4", f"{BFLOAT16} WIDTH=8"], ["BRANCHES=1 CURVED=0"]),
    *variants("conv_mma.cu", [f"{FLOAT16} TILE_COLUMNS=128", f"{BFLOAT16} TILE_COLUMNS=32"], PASSES),
    *variants("conv_fma.cu", [f"{FLOAT32} SUM=float", f"{FLOAT64} SUM=double"], ORDERS, PASSES),
    *variants("depthwise.cu", [f"{FLOAT32} TILE_COLUMNS=64", f"{FLOAT16} TILE_COLUMNS=16"], ["SUM=float"], PASSES),
    *variants("totals.cu", [FLOAT32]),
    *variants("statistics.cu", [FLOAT32]),
    *variants("mask.cu"),
]
RARE = [
    "vol2col.cu ITEM_BYTES=32 ITEM_ALIGNMENT=8",
    f"stencil.cu {FLOAT64} WIDTH=1 DEPTH_TAPS=1 SIDE=5 STRIDE=2 STAGED=0",
    f"stencil.cu {BFLOAT16} WIDTH=1 DEPTH_TAPS=3 SIDE=3 STRIDE=2 STAGED=1",
    f"measure.cu {FLOAT64} WIDTH=1",
    f"col2vol.cu {BFLOAT16} SUM=double",
    f"slices.cu {FLOAT16} WIDTH=8",
    "transpose.cu ITEM_BYTES=1 ITEM_ALIGNMENT=1",
    f"prelu.cu {FLOAT64} WIDTH=1",
    f"unit.cu {FLOAT64} WIDTH=2 BRANCHES=2 CURVED=1",
    f"conv_mma.cu {FLOAT16} TILE_COLUMNS=128 FOR_FILTER=1",
    f"conv_fma.cu {BFLOAT16} SUM=double SOURCE_IS_PLANAR=1 FOR_FILTER=0",
    *variants("depthwise.cu", [f"{FLOAT64} TILE_COLUMNS=32 SUM=double"], PASSES),
    f"totals.cu {FLOAT64}",
    f"statistics.cu {FLOAT64}",
]

pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


def compiled(variant, architecture):
    """What ptxas reports."""
    file, *defines = variant.split()
    # The least shared memory that a block gets on any supported GPU.
    options = ["-std=c++17", f"-DSHARED_BYTES={99 * 1024}", *(f"-D{define}" for define in defines)]
    command = ["nvcc", "-cubin", f"-arch={architecture}", "-Werror=all-warnings", "-Xptxas=-v", "-o", "/dev/null"]
    process = subprocess.run([*command, *options, SOURCES / file], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_every_file_is_listed():
    assert {variant.split()[0] for variant in HOT} == {path.name for path in SOURCES.glob("*.cu")}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", HOT)
def test_hot_variants_stay_in_registers(variant, architecture):
    report = compiled(f"{variant} INDEX_BITS=32 MOST_AXES=4", architecture)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report


@pytest.mark.parametrize("variant", RARE)
def test_rare_variants_compile(variant):
    assert "Compiling entry function" in compiled(f"{variant} INDEX_BITS=64 MOST_AXES=64", "sm_80")
