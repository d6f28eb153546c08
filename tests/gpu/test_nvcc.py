"""The real nvcc compiles every kernel without a warning, and spills no register in the variants that are timed.

In each, it must also put every field of the argument where the launcher does.
"""

import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

from convgrad._activations import ACTIVATIONS
from convgrad._gpu.runtime import arguments
from convgrad._gpu.runtime.options import COMMON_OPTIONS
from convgrad._gpu.runtime.structs import Array, Struct

SOURCES = Path(__file__).resolve().parents[2] / "cuda_src"
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = (f"KIND={kind}" for kind in range(4))
FOUR_BYTES = "ITEM_BYTES=4 ITEM_ALIGNMENT=4"
ORDERS = "SOURCE_IS_PLANAR=0", "SOURCE_IS_PLANAR=1"
STAGINGS = "STAGED=0", "STAGED=1"
LARGE_STENCILS = "DEPTH_TAPS=1 SIDE=7", "DEPTH_TAPS=3 SIDE=3"
EPILOGUES = {name: f"ACTIVATION={act.code} SMOOTH={int(act.needs_input)}" for name, act in ACTIVATIONS.items()}
PLAIN = EPILOGUES[None]
PASSES = f"FOR_FILTER=0 {PLAIN}", f"FOR_FILTER=1 {PLAIN}"
MMA = "WARPGROUPS=0 STAGES=2 BLOCKS=2 SOURCE_IS_THIN=0"
ARGUMENTS = {
    "bias.cu": arguments.BIAS_GRAD,
    "border.cu": arguments.BORDERING,
    "col2vol.cu": arguments.COL2VOL,
    "conv_fma.cu": arguments.CONVOLUTION,
    "conv_mma.cu": arguments.CONVOLUTION,
    "depthwise.cu": arguments.CONVOLUTION,
    "mask.cu": arguments.MASK,
    "measure.cu": arguments.MEASUREMENT,
    "prelu.cu": arguments.PRELU,
    "slices.cu": arguments.SLICE,
    "statistics.cu": arguments.STATISTICS,
    "stencil.cu": arguments.STENCIL,
    "totals.cu": arguments.TOTALS,
    "transpose.cu": arguments.TRANSPOSITION,
    "unit.cu": arguments.UNIT,
    "vol2col.cu": arguments.VOL2COL,
}


def variants(file, *choices):
    return [" ".join((file, *chosen)) for chosen in product(*choices)]


HOT = [
    *variants("vol2col.cu", [FOUR_BYTES]),
    *variants("col2vol.cu", [f"{FLOAT32} SUM=float"]),
    *variants("border.cu", [FOUR_BYTES, f"{FLOAT32} SUM=float {PLAIN}"]),
    *variants("measure.cu", [f"{FLOAT16} WIDTH=8", f"{FLOAT32} WIDTH=4"]),
    *variants("stencil.cu", [f"{FLOAT16} WIDTH=2 DEPTH_TAPS=1 SIDE=3 {PLAIN}"], ["STRIDE=1", "STRIDE=2"], STAGINGS),
    *variants("stencil.cu", [f"{FLOAT32} WIDTH=2 DEPTH_TAPS=1 SIDE=3 STAGED=0 {PLAIN}"], ["STRIDE=1", "STRIDE=2"]),
    *variants(
        "stencil.cu", [f"{FLOAT32} STAGED=0", f"{FLOAT16} STAGED=1"], [f"WIDTH=1 STRIDE=1 {PLAIN}"], LARGE_STENCILS
    ),
    *variants("slices.cu", [f"{FOUR_BYTES} WIDTH=4"]),
    *variants("transpose.cu", [FOUR_BYTES], ["READ_SIDE=64 WRITTEN_SIDE=64", "READ_SIDE=16 WRITTEN_SIDE=256"]),
    *variants("prelu.cu", [f"{FLOAT32} WIDTH=4", f"{FLOAT16} WIDTH=8"]),
    *variants("bias.cu", [f"{BFLOAT16} WIDTH=8"]),
    *variants("unit.cu", [f"{FLOAT16} WIDTH=8 BRANCHES=1", f"{FLOAT32} WIDTH=4 BRANCHES=2"], ["SMOOTH=0", "SMOOTH=1"]),
    *variants("unit.cu", [f"{FLOAT32} WIDTH=4", f"{BFLOAT16} WIDTH=8"], ["BRANCHES=1 SMOOTH=0"]),
    *variants("conv_mma.cu", [f"{FLOAT16} TILE_COLUMNS=128", f"{BFLOAT16} TILE_COLUMNS=32"], [MMA], PASSES),
    *variants("conv_fma.cu", [f"{FLOAT32} SUM=float", f"{FLOAT64} SUM=double"], ORDERS, PASSES),
    *variants("depthwise.cu", [f"{FLOAT32} TILE_COLUMNS=64", f"{FLOAT16} TILE_COLUMNS=16"], ["SUM=float"], PASSES),
    f"depthwise.cu {FLOAT32} TILE_COLUMNS=4 SUM=float FOR_FILTER=0 {PLAIN}",
    *variants("totals.cu", [FLOAT32]),
    *variants("statistics.cu", [FLOAT32]),
    *variants("mask.cu"),
]
# Every store of a convolution, with the ReLU that holds a slope and the activation that has the longest code.
STORES = [
    f"conv_mma.cu {FLOAT16} TILE_COLUMNS=128 FOR_FILTER=0 {MMA}",
    f"conv_fma.cu {FLOAT32} SUM=float SOURCE_IS_PLANAR=1 FOR_FILTER=0",
    f"depthwise.cu {FLOAT32} TILE_COLUMNS=64 SUM=float FOR_FILTER=0",
    f"stencil.cu {FLOAT32} WIDTH=2 DEPTH_TAPS=1 SIDE=3 STRIDE=1 STAGED=0",
    f"stencil.cu {FLOAT16} WIDTH=2 DEPTH_TAPS=1 SIDE=3 STRIDE=1 STAGED=1",
    f"border.cu {FLOAT32} SUM=float",
]
HOT += [f"{store} {EPILOGUES[act]}" for store in STORES for act in ("leaky_relu", "gelu")]
ON_HOPPER = [
    *variants(f"conv_mma.cu {FLOAT16} TILE_COLUMNS=128 STAGES=3 BLOCKS=2 SOURCE_IS_THIN=0", PASSES),
    f"conv_mma.cu {BFLOAT16} TILE_COLUMNS=128 STAGES=3 BLOCKS=2 SOURCE_IS_THIN=0 FOR_FILTER=0 {EPILOGUES['gelu']}",
    f"conv_mma.cu {BFLOAT16} TILE_COLUMNS=64 STAGES=2 BLOCKS=3 SOURCE_IS_THIN=1 FOR_FILTER=0 {PLAIN}",
    f"conv_mma.cu {FLOAT16} TILE_COLUMNS=32 STAGES=2 BLOCKS=4 SOURCE_IS_THIN=0 FOR_FILTER=0 {PLAIN}",
    f"conv_mma.cu {BFLOAT16} TILE_COLUMNS=32 STAGES=3 BLOCKS=2 SOURCE_IS_THIN=1 FOR_FILTER=1 {PLAIN}",
]
RARE = [
    *variants("border.cu", [f"{FLOAT64} SUM=double"], EPILOGUES.values()),
    "vol2col.cu ITEM_BYTES=32 ITEM_ALIGNMENT=8",
    f"stencil.cu {FLOAT64} WIDTH=1 DEPTH_TAPS=1 SIDE=5 STRIDE=2 STAGED=0 {PLAIN}",
    f"stencil.cu {BFLOAT16} WIDTH=1 DEPTH_TAPS=3 SIDE=3 STRIDE=2 STAGED=1 {PLAIN}",
    f"measure.cu {FLOAT64} WIDTH=1",
    f"col2vol.cu {BFLOAT16} SUM=double",
    f"slices.cu {FLOAT16} WIDTH=8",
    "transpose.cu ITEM_BYTES=1 ITEM_ALIGNMENT=1 READ_SIDE=128 WRITTEN_SIDE=32",
    f"prelu.cu {FLOAT64} WIDTH=1",
    f"unit.cu {FLOAT64} WIDTH=2 BRANCHES=2 SMOOTH=1",
    f"conv_mma.cu {FLOAT16} TILE_COLUMNS=128 FOR_FILTER=1 {MMA} {PLAIN}",
    f"conv_fma.cu {BFLOAT16} SUM=double SOURCE_IS_PLANAR=1 FOR_FILTER=0 {PLAIN}",
    *variants("depthwise.cu", [f"{FLOAT64} TILE_COLUMNS=32 SUM=double"], PASSES),
    f"totals.cu {FLOAT64}",
    f"statistics.cu {FLOAT64}",
]

pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]


def layout_checks(outermost, path, definition, constants, first_word):
    """Assertions in C++ that each word of this part of a struct lies where it is packed."""
    if isinstance(definition, Struct):
        constants = definition.constants_within(constants)
        for name, field in definition.fields.items():
            yield from layout_checks(outermost, f"{path}.{name}".lstrip("."), field, constants, first_word)
            first_word += field.count_words(constants)
    elif isinstance(definition, Array):
        last = constants.get(definition.length, definition.length) - 1
        first_word += last * definition.entry.count_words(constants)
        yield from layout_checks(outermost, f"{path}[{last}]", definition.entry, constants, first_word)
    else:
        yield f"static_assert(offsetof({outermost}, {path}) == {8 * first_word});"


def with_layout_checks(file, defines):
    constants = {name: int(value) for name, value in (define.split("=") for define in defines) if value.isdigit()}
    struct = arguments.FOLDING if file == "border.cu" and "KIND" in constants else ARGUMENTS[file]
    size = f"static_assert(sizeof({struct.name}) == {8 * struct.count_words(constants)});"
    return "\n".join([f'#include "{SOURCES / file}"', size, *layout_checks(struct.name, "", struct, constants, 0), ""])


def compiled(variant, architecture, folder):
    """What ptxas reports."""
    file, *defines = variant.split()
    source = folder / "checked.cu"
    source.write_text(with_layout_checks(file, defines))
    # The least shared memory that a block gets on any supported GPU; or what each of two gets on Hopper.
    shared_kib = 113 if "WARPGROUPS=1" in defines else 99
    options = [*COMMON_OPTIONS, f"-DSHARED_BYTES={shared_kib * 1024}", *(f"-D{define}" for define in defines)]
    command = ["nvcc", "-cubin", f"-arch={architecture}", "-Werror=all-warnings", "-Xptxas=-v", "-o", "/dev/null"]
    process = subprocess.run([*command, *options, source], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_every_file_is_listed():
    assert {variant.split()[0] for variant in HOT} == {path.name for path in SOURCES.glob("*.cu")}


@pytest.mark.parametrize(
    ("variant", "architecture"),
    [*product(HOT, ["sm_80", "sm_90a"]), *((f"{variant} WARPGROUPS=1", "sm_90a") for variant in ON_HOPPER)],
)
def test_hot_variants_stay_in_registers(variant, architecture, tmp_path):
    report = compiled(f"{variant} INDEX_BITS=32 MOST_AXES=4", architecture, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert "serialized" not in report  # as ptxas says where it has to wait for each of Hopper's products


@pytest.mark.parametrize("variant", RARE)
def test_rare_variants_compile(variant, tmp_path):
    assert "Compiling entry function" in compiled(f"{variant} INDEX_BITS=64 MOST_AXES=64", "sm_80", tmp_path)
