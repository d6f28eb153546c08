"""The spellings that the convolution functions accept, and what they return."""

from itertools import permutations

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import BOUNDS, assert_equal
from support.arrays import FIRST, FLOAT32, HALF_TYPES, LAST, LAYOUTS, Guarded, Storage, integers, normals, to_layout
from support.conv_trial import ConvTrial, images_in
from support.layers import FAMILY_LAYERS, Layer

LAYER = Layer((2, 3, 9, 8), (4, 3, 3, 2))
PAIRS = ((1, 2), (3, 0))


@pytest.fixture
def trial():
    return ConvTrial(LAYER, FLOAT32, integers, {})


@pytest.mark.parametrize(
    ("option", "spelling", "meaning"),
    [
        ("padding", 2, ((2, 2), (2, 2))),
        ("padding", np.int8(2), ((2, 2), (2, 2))),
        ("padding", [1, 2], ((1, 1), (2, 2))),
        ("padding", np.array([1, 2]), ((1, 1), (2, 2))),
        ("padding", [[1, 2], [3, 0]], PAIRS),
        ("padding", np.array(PAIRS, np.uint16), PAIRS),
        ("padding", (1, 2, 3, 0), PAIRS),
        ("padding", "valid", 0),
        ("padding", "VALID", 0),
        ("padding", "same", ((1, 1), (0, 1))),
        ("padding", "Same", ((1, 1), (0, 1))),
        ("stride", np.int64(2), (2, 2)),
        ("stride", np.array(2), (2, 2)),
        ("stride", [3, np.int32(1)], (3, 1)),
        ("dilation", np.array([1, 3]), (1, 3)),
        ("groups", np.int16(1), 1),
    ],
    ids=repr,
)
def test_spellings_of_the_geometry(trial, option, spelling, meaning):
    y = convgrad.conv(trial.x, trial.w, algorithm="direct", **{option: spelling})
    assert_equal(y, reference.conv(trial.x, trial.w, **{option: meaning}))


def test_two_ints_pad_one_axis_before_and_after():
    assert_equal(convgrad.conv([[[1.0, 2.0]]], [[[1.0]]], padding=(1, 2)), [[[0, 1, 2, 0, 0]]])


@pytest.mark.parametrize(
    ("name", "rank", "layout"),
    [
        ("NCL", 1, FIRST),
        ("NCHW", 2, FIRST),
        ("NCDHW", 3, FIRST),
        ("NLC", 1, LAST),
        ("NHWC", 2, LAST),
        ("NDHWC", 3, LAST),
    ],
)
@pytest.mark.parametrize("case", [str.upper, str.lower, str.title], ids=lambda case: case.__name__)
def test_layout_names(rng, name, rank, layout, case):
    x, w = integers(rng, (2, 3, *[4] * rank)), integers(rng, (5, 3, *[2] * rank))
    y = convgrad.conv(to_layout(x, layout), w, layout=case(name), algorithm="direct")
    assert_equal(y, to_layout(reference.conv(x, w), layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
@pytest.mark.parametrize("first", LAYOUTS)
def test_results_have_the_memory_order_of_the_first_image(first, second, layout):
    trial = ConvTrial(LAYER, FLOAT32, integers, {"x": Storage(first), "dy": Storage(second)})
    x, dy = to_layout(trial.x, layout), to_layout(trial.dy, layout)
    assert convgrad.conv(x, trial.w, layout=layout).strides == to_layout(Storage(first).place(trial.dy), layout).strides
    assert convgrad.conv_grad(x, trial.w, dy, wrt="x", layout=layout).strides == x.strides
    like_dy = to_layout(Storage(second).place(trial.x), layout).strides
    assert convgrad.conv_transpose(dy, trial.w, layout=layout).strides == like_dy
    assert convgrad.conv_grad(x.shape, trial.w, dy, wrt="x", layout=layout).strides == like_dy


@pytest.mark.parametrize("wrt", [p for count in (1, 2, 3) for p in permutations(("x", "w", "bias"), count)], ids=repr)
def test_gradients_come_in_the_order_of_wrt(trial, wrt):
    gradients = convgrad.conv_grad(trial.x, trial.w, trial.dy, wrt=wrt, algorithm="direct")
    assert isinstance(gradients, tuple)
    for name, gradient in zip(wrt, gradients, strict=True):
        trial.expected["d" + name].assert_exact(gradient)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_every_pair_of_gradients_is_accurate(name, order):
    trial = ConvTrial(FAMILY_LAYERS[name], FLOAT32, normals, images_in(order))
    for pair in [("dx", "dw"), ("dx", "dbias"), ("dw", "dbias")]:
        trial.verify("auto", pair, thread_counts=[2])


def test_default_gradients_are_x_and_w(trial):
    dx, dw = convgrad.conv_grad(trial.x, trial.w, trial.dy)
    trial.expected["dx"].assert_within(BOUNDS["auto"][FLOAT32], dx)
    trial.expected["dw"].assert_within(BOUNDS["auto"][FLOAT32], dw)


def test_a_shape_stands_in_for_values_that_are_not_needed(trial):
    x, w, dy = trial.x, trial.w, trial.dy
    trial.expected["dx"].assert_exact(convgrad.conv_grad(x.shape, w, dy, wrt="x", algorithm="direct"))
    trial.expected["dw"].assert_exact(convgrad.conv_grad(x, w.shape, dy, wrt="w", algorithm="direct"))
    trial.expected["dbias"].assert_exact(convgrad.conv_grad(x.shape, w.shape, dy, wrt="bias"))


def test_out_is_returned(trial):
    y, dx, dw = (np.empty(shape, np.float32) for shape in (LAYER.y, LAYER.x, LAYER.w))
    assert convgrad.conv(trial.x, trial.w, out=y) is y
    assert convgrad.conv_transpose(trial.dy, trial.w, out=dx) is dx
    assert convgrad.conv_grad(trial.x, trial.w, trial.dy, wrt="w", out=dw) is dw
    first, second = convgrad.conv_grad(trial.x, trial.w, trial.dy, wrt=("w", "x"), out=(dw, dx))
    assert first is dw
    assert second is dx


def test_a_none_entry_accumulates_from_zero(trial):
    out = (None, np.ones(LAYER.w, np.float32), None)
    dx, dw, dbias = convgrad.conv_grad(
        trial.x, trial.w, trial.dy, wrt=("x", "w", "bias"), out=out, accumulate=True, algorithm="direct"
    )
    trial.expected["dx"].assert_exact(dx)
    trial.expected["dw"].plus(1).assert_exact(dw)
    trial.expected["dbias"].assert_exact(dbias)


def test_accumulating_an_empty_batch_changes_nothing(trial):
    dw, dbias = np.full(LAYER.w, 7, np.float32), np.full(4, 7, np.float32)
    convgrad.conv_grad(trial.x[:0], trial.w, trial.dy[:0], wrt=("w", "bias"), out=(dw, dbias), accumulate=True)
    assert np.all(dw == 7)
    assert np.all(dbias == 7)


def test_out_may_interleave_with_an_input_that_it_does_not_touch(trial):
    both = np.zeros((*LAYER.x, 2), np.float32)
    both[..., 0] = trial.x
    dx, dw = convgrad.conv_grad(both[..., 0], trial.w, trial.dy, out=(both[..., 1], None), algorithm="direct")
    trial.expected["dx"].assert_exact(dx)
    trial.expected["dw"].assert_exact(dw)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_16_bit_parameter_gradients_go_unrounded_into_float32(name, dtype, order, accumulate):
    layer = FAMILY_LAYERS[name]
    # With these means the sums are far beyond the integers that either type can hold.
    trial = ConvTrial(layer, dtype, integers, images_in(order), x_mean=50)
    dy, start = trial.dy + dtype.type(30), 0.5 if accumulate else None
    dw, dbias = Guarded(layer.w, FLOAT32, initial=start), Guarded(layer.w[:1], FLOAT32, initial=start)
    options = layer.options | {"algorithm": "direct", "accumulate": accumulate}
    convgrad.conv_grad(trial.x, trial.w, dy, wrt=("w", "bias"), out=(dw.array, dbias.array), **options)
    assert_equal(dw.take(), reference.conv_dw(trial.x, layer.w, dy, **layer.options) + (start or 0))
    assert_equal(dbias.take(), reference.sum_per_channel(reference.float64(dy)) + (start or 0))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (6, 6)),
        ({"stride": (2, 3)}, (9, 14)),
        ({"stride": 2, "padding": ((1, 2), (0, 1)), "dilation": (2, 1)}, (8, 9)),
        ({"stride": (2, 3), "padding": "same"}, (8, 15)),
    ],
    ids=repr,
)
def test_conv_transpose_picks_the_smallest_size(rng, options, size):
    y, w = integers(rng, (2, 4, 4, 5)), integers(rng, (4, 3, 3, 2))
    x = convgrad.conv_transpose(y, w, algorithm="direct", **options)
    assert_equal(x, reference.conv_dx((2, 3, *size), w, y, **options))


@pytest.mark.parametrize("padding", [1, "same"])
@pytest.mark.parametrize("size", [(7, 9), (8, 9), (7, 10)], ids=repr)
def test_conv_transpose_takes_its_size_from_the_argument_or_from_out(rng, size, padding):
    y, w = integers(rng, (2, 4, 4, 5)), integers(rng, (4, 3, 3, 3))
    options = {"stride": 2, "padding": padding, "groups": 2}
    expected = reference.conv_dx((2, 6, *size), w, y, **options)
    assert_equal(convgrad.conv_transpose(y, w, size, algorithm="direct", **options), expected)
    out = np.empty(expected.shape, np.float32)
    assert_equal(convgrad.conv_transpose(y, w, out=out, algorithm="direct", **options), expected)
