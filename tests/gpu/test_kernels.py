"""Paths that only the GPU has. The operation tests, with --device=cuda, cover the rest."""

import re
from dataclasses import replace

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import BFLOAT16, FIRST, FLOAT16, FLOAT32, FLOAT64, HALF_TYPES, LAST, LAYOUTS, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.gpu_cases import SMALL_CASES, convolution, sum_far_apart
from support.layers import Layer
from support.unit_trial import MODES, RESIDUALS, UnitTrial, shortcut_for
from support.unit_trial import images_in as unit_images_in

TENSOR_LAYERS = {
    "3x3": Layer((2, 40, 13, 12), (72, 40, 3, 3), padding=1),
    "1x1 to many": Layer((3, 8, 7, 9), (248, 8, 1, 1)),
    "1x1 from many": Layer((3, 264, 5, 3), (8, 264, 1, 1)),
    "stride and dilation": Layer((2, 16, 15, 17), (24, 16, 3, 4), stride=(2, 3), padding=(4, 5), dilation=2),
    "stride above the kernel": Layer((2, 8, 13, 14), (8, 8, 1, 2), stride=3),
    "groups": Layer((2, 48, 9, 9), (24, 16, 3, 3), padding=1),
    "volume": Layer((1, 8, 7, 8, 9), (16, 8, 3, 3, 3), stride=(2, 1, 1), padding=1),
    "first layer": Layer((2, 3, 21, 19), (24, 3, 7, 7), stride=2, padding=3),
    "last layer": Layer((2, 17, 9, 11), (1, 17, 3, 3), padding=1),
    "odd channels": Layer((2, 21, 9, 5), (67, 21, 3, 1)),
    "over a table of terms": Layer((1, 88, 6, 6), (8, 88, 5, 5), padding=1),
    "signal over several cuts": Layer((1, 8, 2501), (8, 8, 5), padding=((4, 0),)),
}
DEPTHWISE_IN_PACKS = {
    "few channels": Layer((2, 24, 23, 25), (24, 1, 3, 3), padding=1),
    "many channels at stride 2": Layer((2, 136, 11, 13), (136, 1, 5, 5), stride=2, padding=2),
    "over a table of taps": Layer((1, 8, 311), (8, 1, 300), padding=20),
}
STENCILS = {
    "3x3": Layer((2, 6, 37, 13), (6, 1, 3, 3), padding=1),
    "3x3 unpadded": Layer((3, 5, 3, 70), (5, 1, 3, 3)),
    "3x3 in wide padding": Layer((1, 2, 2, 1), (2, 1, 3, 3), padding=((4, 1), (3, 5))),
    "3x3 at stride 2": Layer((2, 70, 36, 12), (70, 1, 3, 3), stride=2, padding=((1, 0), (0, 0))),
    "5x5 at stride 2": Layer((2, 3, 11, 14), (3, 1, 5, 5), stride=2, padding=((3, 2), (2, 2))),
    "7x7": Layer((2, 4, 18, 9), (4, 1, 7, 7), padding=3),
    "3x3x3": Layer((2, 3, 4, 7, 9), (3, 1, 3, 3, 3), stride=(1, 2, 2), padding=((2, 0), (1, 1), (1, 1))),
    "3x3 on slices": Layer((1, 2, 3, 5, 6), (2, 1, 1, 3, 3), padding=1),
}


def names(launched):
    return {launch["name"] for launch in launched}


def test_the_small_cases_launch_every_kernel(mirrored, launched):
    from convgrad._gpu.runtime.compiler import SOURCES

    for case in SMALL_CASES.values():
        case()
    kernels = {name for file in SOURCES.glob("*.cu") for name in re.findall(r"(\w+)\(ARGUMENTS", file.read_text())}
    assert names(launched) == kernels
    for name in "prelu_grad", "slice_grad", "bias_grad", "measure_slots", "normalise", "norm_sums", "norm_grad":
        assert max(launch["WIDTH"] for launch in launched if launch["name"] == name) == 8
    tiles = {(launch["TILE_COLUMNS"], launch["FOR_FILTER"]) for launch in launched if launch["name"] == "conv_mma"}
    assert tiles >= {(128, 0), (128, 1), (64, 0), (32, 0), (32, 1)}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_cases_with_64_bit_indices(mirrored, launched, monkeypatch, name):
    monkeypatch.setattr("convgrad._gpu.runtime.launches.SHORT_REACH", 0)
    SMALL_CASES[name]()
    assert {launch["INDEX_BITS"] for launch in launched} == {64}


@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_cases_on_a_grid_so_short_that_each_block_loops(mirrored, monkeypatch, name):
    monkeypatch.setattr("convgrad._gpu.runtime.launches.MOST_BLOCKS", 1)
    SMALL_CASES[name]()


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", TENSOR_LAYERS)
def test_tensor_cores(mirrored, launched, tensor_instructions, name, dtype, order):
    values = integers if order == LAST else normals
    ConvTrial(TENSOR_LAYERS[name], dtype, values, images_in(order), accumulate=dtype == BFLOAT16).verify("direct")
    assert "conv_mma" in names(launched)
    assert not {"conv_fma", "depthwise"} & names(launched)


@pytest.mark.parametrize("details", [{"offset": 1}, {"margin": 4}, {"margin": 8}, {"steps": (-1, 2)}], ids=repr)
def test_tensor_cores_on_operands_that_are_not_in_aligned_eights(mirrored, details):
    ConvTrial(TENSOR_LAYERS["groups"], FLOAT16, integers, images_in(LAST, **details)).verify("direct")


def test_a_nan_on_the_tensor_cores_reaches_only_what_depends_on_it(mirrored, tensor_instructions):
    x, w = np.zeros((2, 8, 6, 6), FLOAT16), np.ones((8, 8, 3, 3), FLOAT16)
    x[0, 0, -1, -1] = np.nan
    expected = np.zeros(x.shape)
    expected[0, :, -2:, -2:] = np.nan
    assert_equal(convgrad.conv(x, w, padding=1), expected)
    assert_equal(convgrad.conv_transpose(x, w, padding=1), expected)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, FLOAT16], ids=str)
@pytest.mark.parametrize("name", DEPTHWISE_IN_PACKS)
def test_depthwise_on_packs_of_channels(mirrored, name, dtype):
    convolution(DEPTHWISE_IN_PACKS[name], dtype, LAST)


@pytest.mark.parametrize(
    ("dtype", "order"), [(FLOAT32, FIRST), (FLOAT32, LAST), (FLOAT64, LAST), (FLOAT16, LAST)], ids=str
)
def test_few_channels_on_either_side_in_several_tiles(mirrored, launched, dtype, order):
    convolution(Layer((2, 3, 29, 23), (4, 3, 3, 3), padding=1), dtype, order)
    assert {launch["TILE_COLUMNS"] for launch in launched if launch.get("FOR_FILTER") == 0} == {4}


@pytest.mark.parametrize(("dtype", "order"), [(FLOAT32, FIRST), (FLOAT16, LAST)], ids=str)
@pytest.mark.parametrize("name", STENCILS)
def test_stencils(mirrored, launched, name, dtype, order):
    ConvTrial(STENCILS[name], dtype, integers, images_in(order), accumulate=order == LAST).verify("direct")
    assert {"stencil", "stencil_sums"} <= names(launched)


@pytest.mark.parametrize("channels", [8, 72])
@pytest.mark.parametrize("name", STENCILS)
def test_stencils_on_16_bit_channels_in_eights(mirrored, launched, name, channels):
    layer, dtype = STENCILS[name], FLOAT16 if channels == 8 else BFLOAT16
    layer = replace(layer, x=(layer.x[0], channels, *layer.x[2:]), w=(channels, *layer.w[1:]))
    ConvTrial(layer, dtype, integers, images_in(LAST), accumulate=channels == 8).verify("direct")
    assert {(launch["name"], launch["STAGED"]) for launch in launched if "STAGED" in launch} == {
        ("stencil", 1),
        ("stencil_sums", 1),
    }


@pytest.mark.parametrize(
    ("details", "is_staged"),
    [({"offset": 2}, 0), ({"margin": 4}, 0), ({"margin": 8}, 1), ({"steps": (-1, 2)}, 1)],
    ids=repr,
)
def test_stencils_on_eights_that_lie_apart(mirrored, launched, details, is_staged):
    layer = Layer((2, 16, 9, 7), (16, 1, 3, 3), padding=1)
    ConvTrial(layer, FLOAT16, integers, images_in(LAST, **details)).verify("direct")
    assert {launch["STAGED"] for launch in launched if "STAGED" in launch} == {is_staged}


@pytest.mark.parametrize("name", ["3x3", "3x3 at stride 2"])
def test_stencils_in_float64_on_reversed_operands(mirrored, name):
    ConvTrial(STENCILS[name], FLOAT64, normals, images_in(LAST, steps=(-1, 2))).verify("direct")


def test_an_infinite_corner_reaches_only_the_tap_that_reads_it(mirrored):
    x, expected = np.ones((1, 2, 5, 5), FLOAT32), np.full((2, 1, 3, 3), 9.0)
    x[0, 0, 0, 0] = expected[0, 0, 0, 0] = np.inf
    assert_equal(convgrad.conv_grad(x, (2, 1, 3, 3), np.ones((1, 2, 3, 3), FLOAT32), groups=2, wrt="w"), expected)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT64], ids=str)
@pytest.mark.parametrize(("channels", "pixels"), [(9, 300), (20, 131), (70, 67), (131, 20), (300, 9)])
def test_transposing_in_tiles_of_every_shape(gpu, launched, rng, channels, pixels, dtype):
    x = integers(rng, (2, channels, pixels), dtype)
    assert_equal(convgrad.cuda.to_device(x).transpose((0, 2, 1)).reshape(-1).get(), x.transpose(0, 2, 1).ravel())
    assert "transpose" in names(launched)


@pytest.mark.parametrize(("width", "kernel", "stride"), [(700, 5, 3), (5000, 4, 3), (900, 310, 300)])
def test_columns_wider_than_a_block(mirrored, rng, width, kernel, stride):
    vol, window = integers(rng, (1, 2, 3, width)), {"stride": (1, stride), "padding": 1}
    col = convgrad.vol2col(vol, (2, kernel), **window)
    assert_equal(col, reference.vol2col(vol, (2, kernel), **window))
    assert_equal(convgrad.col2vol(col, (3, width), **window), reference.col2vol(col, (3, width), **window))


@pytest.mark.parametrize(("stride", "sums"), [(1, "double"), (2, "float")])
def test_col2vol_sums_in_double_only_where_a_cell_has_many_entries(mirrored, launched, rng, stride, sums):
    size, window = (11, 620), {"stride": (1, stride)}
    col = integers(rng, (1, 1, 2, 300, 10, 320 // stride + 1))
    assert_equal(convgrad.col2vol(col, size, **window), reference.col2vol(col, size, **window))
    assert [launch["SUM"] for launch in launched if launch["name"] == "col2vol"] == [sums]


@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "order"), [(FLOAT16, LAST), (FLOAT32, FIRST), (FLOAT64, LAST)], ids=str)
def test_units_in_whole_packs(mirrored, launched, dtype, order, mode, residual):
    layer = Layer((2, 8, 12, 14), (24, 8, 3, 3), padding=1)
    residual = shortcut_for(layer, channels=16) if residual == "shortcut" else residual
    UnitTrial(layer, dtype, mode, residual, unit_images_in(order)).verify("direct")
    assert {launch["WIDTH"] for launch in launched if launch["name"] == "normalise"} == {16 // dtype.itemsize}
    assert "pack_mask" not in names(launched)


@pytest.mark.parametrize("shape", [(65_536, 1, 2), (1, 65_536, 2)], ids=["batch", "channels"])
def test_more_than_a_grid_has_rows(mirrored, rng, shape):
    x, w = integers(rng, shape), integers(rng, (shape[1], 1, 1))
    assert_equal(convgrad.conv(x, w, groups=shape[1]), x * w[:, 0])
    dx, dw = convgrad.conv_grad(x, w, x, groups=shape[1])
    assert_equal(dx, x * w[:, 0])
    assert_equal(dw.ravel(), (x * x).sum(axis=(0, 2)))
    assert_equal(convgrad.col2vol(convgrad.vol2col(x, (2,)), (2,)), x)
    assert_equal(convgrad.prelu_grad(x, w.ravel(), x, wrt="alpha"), np.where(x > 0, 0, x * x).sum(axis=(0, 2)))


def test_offsets_past_2_to_the_32(gpu):
    assert_equal(sum_far_apart(), [31])
