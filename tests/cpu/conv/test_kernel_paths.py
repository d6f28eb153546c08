"""Paths that only particular shapes take. Each test first checks, from the plan, that it gets there."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from convgrad._cpu.conv.depthwise.block import did_read_ahead
from ml_dtypes import bfloat16

import convgrad
from convgrad._cpu.runtime import processor, team
from convgrad._cpu.runtime.tuning import PROCESSORS, USUAL
from convgrad.ops.explain import _plans
from support.arrays import FIRST, LAST, Storage, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import MEDIUM_LAYERS, SCHEME_LAYERS, Layer
from support.machine import STAND_IN, forcing, using_instruction_set

FLOAT32, FLOAT64, BFLOAT16 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(bfloat16)
every_order = pytest.mark.parametrize("order", [FIRST, LAST])

TAPS_AS_ROWS = {
    "one output": Layer((2, 41, 5, 19, 23), (1, 41, 3, 3, 3), padding=1),
    "one output of a long filter": Layer((1, 701, 9, 37), (1, 701, 1, 5), padding=(0, 3)),
    "two inputs at stride 2": Layer((2, 2, 33, 47), (49, 2, 5, 7), stride=2, padding=(1, 3)),
    "one input at stride 3": Layer((2, 1, 499), (70, 1, 10), stride=3, padding=2),
}
FEW_PIXELS = {  # each filter has over 2 MiB in float32
    "1x1": Layer((1, 1031, 7, 5), (547, 1031, 1, 1)),
    "3x3 at stride 2": Layer((2, 277, 9, 7), (221, 277, 3, 3), stride=2, padding=1),
    "two groups": Layer((1, 1066, 23), (346, 533, 3), padding=2),
}
DOT_LAYERS = ["stride 2", "many channel chunks", "1x1", "1x1 over 512 channels", "1x1 at stride 2", "three outputs"]


def algorithms_of(trial, algorithm="auto"):
    return {plan["algorithm"] for plan in _plans(trial.x, trial.w, algorithm=algorithm, **trial.layer.options)}


@every_order
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("scheme", SCHEME_LAYERS)
def test_every_winograd_scheme(scheme, dtype, order):
    trial = ConvTrial(SCHEME_LAYERS[scheme], dtype, normals, images_in(order))
    for name in processor.instruction_sets():
        with using_instruction_set(name):
            assert algorithms_of(trial) == {f"winograd {scheme}"}, name
    trial.verify("auto")


@pytest.mark.parametrize("scheme", SCHEME_LAYERS)
def test_every_winograd_scheme_confines_an_inf(scheme, instruction_set):
    trial = ConvTrial(SCHEME_LAYERS[scheme], FLOAT32, normals, images_in(LAST))
    trial.x, trial.dy = trial.x.copy(order="K"), trial.dy.copy(order="K")
    trial.x.flat[trial.x.size // 3] = trial.dy.flat[trial.dy.size // 2] = np.inf
    fast, plain = (trial.run(algorithm, ("y", "dx", "dw")) for algorithm in ("auto", "direct"))
    for name, expected in plain.items():
        assert 0 < np.isfinite(expected).sum() < expected.size
        np.testing.assert_allclose(fast[name], expected, atol=5e-3, err_msg=name)


@every_order
def test_large_filter_on_few_tiles_is_transformed_as_it_is_used(order):
    trial = ConvTrial(Layer((5, 149, 7, 8), (141, 149, 3, 3), padding=1), FLOAT32, normals, images_in(order))
    assert algorithms_of(trial) == {"winograd F(4x4, 3x3)"}
    assert _plans(trial.x, trial.w, padding=1)[0]["panel"].endswith("filter transformed as it is used")
    trial.verify("auto")


@every_order
@pytest.mark.parametrize("filter_order", [FIRST, LAST])
@pytest.mark.parametrize(
    ("variant", "name", "dtype"),
    [
        *zip(["channel lanes"] * 3, FEW_PIXELS, [FLOAT32, BFLOAT16, FLOAT64], strict=True),
        ("in-place channel lanes", "3x3 at stride 2", FLOAT32),
    ],
    ids=str,
)
def test_large_filter_on_few_pixels_is_packed_as_it_is_used(variant, name, dtype, filter_order, order):
    trial = ConvTrial(FEW_PIXELS[name], dtype, integers, images_in(order) | {"w": Storage(filter_order)})
    with forcing(variant):
        plan = _plans(trial.x, trial.w, algorithm="direct", **trial.layer.options)[0]
        assert plan["algorithm"].startswith(variant)
        assert plan["panel"].endswith("filter packed as it is used")
        trial.verify("direct", ("y", "dx"), thread_counts=(1, 3))


def test_a_filter_that_is_packed_as_it_is_used_gives_the_same_bits_on_any_team():
    trial = ConvTrial(FEW_PIXELS["3x3 at stride 2"], FLOAT32, normals, images_in(LAST))
    with forcing("channel lanes"):
        trial.verify("direct", ("y", "dx"))


@every_order
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", TAPS_AS_ROWS)
def test_taps_as_rows_of_the_tile(name, dtype, order):
    layer = TAPS_AS_ROWS[name]
    trial = ConvTrial(layer, dtype, integers, images_in(order))
    with forcing("pixel lanes"):  # two channels can fill enough of a narrow vector to stay in the lanes
        assert any(plan["panel"].endswith("taps as rows") for plan in _plans(trial.x, trial.w, **layer.options))
        trial.verify("direct")
        ConvTrial(layer, dtype, normals, images_in(order)).verify("direct")


@every_order
@pytest.mark.parametrize("name", DOT_LAYERS)
def test_the_bfloat16_microkernel_over_its_software_stand_in(name, order):
    trial = ConvTrial(MEDIUM_LAYERS[name], BFLOAT16, integers, images_in(order))
    with using_instruction_set(STAND_IN):
        assert any(algorithm.endswith("bfloat16 dot") for algorithm in algorithms_of(trial, "direct"))
        results = trial.run("direct", tuple(trial.expected))
    for result_name, result in results.items():
        trial.expected[result_name].assert_exact(result, result_name)


@every_order
def test_dx_is_made_in_the_pass_for_dw_where_memory_is_the_limit(order):
    for name in ("depthwise 3x3", "grey volume"):
        trial = ConvTrial(MEDIUM_LAYERS[name], FLOAT32, integers, images_in(order))
        with convgrad.threads(1):
            plans = _plans(trial.x, trial.w, **trial.layer.options)
        assert [plan["pass"] for plan in plans if plan["with_dw"]] == ["dx"]
        trial.verify("direct")


@every_order
def test_depthwise_that_reads_its_next_block_ahead(order):
    layer = Layer((3, 48, 61, 67), (48, 1, 3, 3), stride=2, padding=1)
    trial = ConvTrial(layer, FLOAT32, integers, images_in(order))
    did_read_ahead()
    with (
        using_instruction_set(processor.instruction_set()),
        patch.dict(USUAL, read_ahead_lines=0.5),  # a vector of 16 bytes never reads the usual number of lines
        patch.dict(PROCESSORS["avx512"][1], clear=True),
        patch.dict(PROCESSORS["avx2"][1], clear=True),
    ):
        trial.verify("direct")
    assert did_read_ahead()


@pytest.mark.parametrize("variant", ["in-place channel lanes", "input lanes", "im2col tap lanes"])
@every_order
def test_what_is_read_in_place_is_read_no_further_than_its_ends(variant, order):
    """Windows reach into padding that does not exist there, and vectors past the last channel or tap."""
    layer = MEDIUM_LAYERS["padded patches"]
    trial = ConvTrial(layer, FLOAT32, integers, images_in(order))
    x, w = amid_nans(trial.x), amid_nans(trial.w)
    with forcing(variant):
        trial.expected["y"].assert_exact(convgrad.conv(x, w, trial.bias, **layer.options), "y")


@pytest.mark.parametrize("channels", [3, 16, 83])
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (3, 1, 2), (4, 4, 1)])
def test_the_stencil_in_place_on_rectangles_of_every_size(kernel, stride, dilation, channels):
    """Each side needs other tiles, narrow or wide, along the rows and down their ends."""
    for side in range(1, 12):
        x_shape = (2, channels, stride * side, stride * (13 - side))
        layer = Layer(x_shape, (channels, 1, kernel, kernel), stride, kernel // 2 * dilation, dilation)
        trial = ConvTrial(layer, FLOAT32, integers, images_in(LAST))
        trial.x, trial.dy = amid_nans(trial.x), amid_nans(trial.dy)
        with forcing("depthwise channel lanes"):
            trial.verify("direct", thread_counts=[1])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("length", [7, 9, 17, 121, 257, 1091])
def test_rows_that_end_within_a_vector_are_finished_once(length, accumulate):
    """Their last vector overlaps the one before it, where a 1x1 layer writes straight into its result."""
    layer = Layer((1, 29, length), (331, 29, 1))
    trial = ConvTrial(layer, FLOAT32, integers, images_in(FIRST, offset=1), accumulate=accumulate)
    with forcing("pixel lanes"):
        trial.verify("direct", ("y", "dx", "transposed"), (1, 2, 7, 29))


@every_order
@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 2, 7001), (2, 2, 3), padding=1),
        Layer((2, 2, 3, 2303), (3, 2, 2, 3), stride=(1, 2)),
        Layer((3, 2, 301, 37), (2, 2, 3, 3), padding=1),
        Layer((2, 41, 45, 53), (1, 41, 1, 1)),
    ],
    ids=["a long line", "long lines with a stride", "many short lines", "1x1"],
)
def test_dw_with_pixels_in_the_lanes_takes_each_pixel_once(layer, order):
    trial = ConvTrial(layer, FLOAT32, integers, images_in(order))
    with forcing("summed pixel lanes"):
        assert _plans(trial.x, trial.w, **layer.options)[-1]["algorithm"] == "summed pixel lanes"
        trial.verify("direct", ("dx", "dw", "dbias"), (1, 3))


def test_a_stencil_whose_smallest_block_is_longer_than_it_would_like():
    """Blocks start on the stride, and under a kernel one row high on several rows of it."""
    trial = ConvTrial(Layer((1, 2, 17, 130, 17), (2, 1, 2, 1, 2), stride=8), FLOAT64, integers, images_in(FIRST))
    with forcing("depthwise row lanes"):
        trial.verify("direct")


def float32_lanes(instruction_set):
    return {"avx512_bf16": 16, "avx512": 16, "avx2": 8}.get(instruction_set, 4)


@pytest.mark.parametrize("stride", [1, 3])
def test_depthwise_pixels_of_half_a_vector(instruction_set, stride):
    groups = float32_lanes(instruction_set) // 2
    layer = Layer((2, groups, 19, 43), (groups, 1, 3, 4), stride, padding=(1, 2))
    trial = ConvTrial(layer, FLOAT32, integers, images_in(LAST))
    with forcing("depthwise pixel lanes"):
        assert _plans(trial.x, trial.w, **layer.options)[0]["algorithm"] == "depthwise pixel lanes"
        trial.verify("direct", ("y", "dx"), (1, 3))


def test_short_sums_that_are_streamed_a_few_pixels_at_a_time(rng, instruction_set):
    """The result is aligned, has several panels, and is large enough to bypass the cache."""
    x, w = integers(rng, (1, 29_003, 3), FLOAT32), integers(rng, (80, 3, 1), FLOAT32)
    with forcing("channel lanes"):
        y = convgrad.conv(x, w, layout=LAST)
    assert y.nbytes > USUAL["streamed_l3"] * processor.cache_bytes()[2]
    np.testing.assert_array_equal(y, x @ w[..., 0].T)


def test_three_vectors_of_outputs_are_one_panel(instruction_set):
    lanes = float32_lanes(instruction_set)
    with forcing("channel lanes"), convgrad.threads(1):
        plans = _plans((2, 3 * lanes, 9, 9), (3 * lanes, 3 * lanes, 2, 2))
    assert [plan["panel"].split()[0] for plan in plans] == [str(3 * lanes)] * 3


def amid_nans(array):
    """A view with the same values and order, and with a NaN on each side of every line."""
    padded = np.full_like(array, np.nan, shape=[length + 2 for length in array.shape])
    view = padded[(slice(1, -1),) * array.ndim]
    view[...] = array
    return view


def test_no_cpu_kernel_can_take_the_gil():
    folder = Path(processor.__file__).parents[1]
    extensions = list(folder.rglob("*.so"))
    assert Path(team.__file__) in extensions
    assert {path.relative_to(folder).parts[0] for path in extensions} >= {"runtime", "tensor", "conv", "ops"}
    assert [path.name for path in extensions if b"PyGILState_Ensure\0" in path.read_bytes()] == []
