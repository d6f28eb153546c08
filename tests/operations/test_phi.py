"""convgrad.phi: Paddle's argument conventions for convolutions, columns, slices and PReLU."""

import numpy as np
import pytest

from convgrad import phi
from support import reference
from support.accuracy import BOUNDS, assert_equal
from support.arrays import FIRST, FLOAT32, LAST, from_layout, integers, normals, to_layout
from support.conv_trial import ConvTrial
from support.layers import Layer

FORMATS = {"NCHW": FIRST, "NCDHW": FIRST, "AnyLayout": FIRST, "NHWC": LAST, "NDHWC": LAST}
CONV_SHAPES = {
    "conv2d_grad": ((2, 4, 9, 10), (6, 2, 3, 2)),
    "depthwise_conv2d_grad": ((2, 3, 9, 10), (6, 1, 3, 2)),
    "conv3d_grad": ((2, 4, 5, 9, 10), (6, 2, 2, 3, 2)),
}


def call_conv_grad(name, x, w, dy, strides, paddings, algorithm, dilations, groups, data_format, **keywords):
    """By position, since the functions differ in the order of `dilations` and `groups`."""
    middle = (dilations, groups) if name == "conv2d_grad" else (groups, dilations)
    return getattr(phi, name)(x, w, dy, strides, paddings, algorithm, *middle, data_format, **keywords)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("padding", ["one per axis", "two per axis", "VALID", "SAME"])
@pytest.mark.parametrize("name", CONV_SHAPES)
def test_convolution_gradients(name, padding, data_format):
    x_shape, w_shape = CONV_SHAPES[name]
    rank, layout = len(x_shape) - 2, FORMATS[data_format]
    strides, dilations, single, double = (1, 2, 1)[-rank:], (1, 2, 3)[-rank:], (0, 1, 2)[-rank:], (1, 0, 2, 1, 0, 3)
    double = double[-2 * rank :]
    paddings, algorithm, meaning = {
        "one per axis": (single, "EXPLICIT", {"padding": single, "dilation": dilations}),
        "two per axis": (double, "EXPLICIT", {"padding": np.reshape(double, (-1, 2)).tolist(), "dilation": dilations}),
        "VALID": (single, "VALID", {"dilation": dilations}),
        "SAME": (single, "SAME", {"padding": "same", "dilation": 1}),
    }[padding]
    layer = Layer(x_shape, w_shape, strides, **meaning)
    trial = ConvTrial(layer, FLOAT32, normals, {})
    x, dy = to_layout(trial.x, layout), to_layout(trial.dy, layout)
    attributes = list(strides), list(paddings), algorithm, list(dilations), layer.groups, data_format
    dx, dw = call_conv_grad(name, x, trial.w, dy, *attributes)
    trial.expected["dx"].assert_within(BOUNDS["auto"][FLOAT32], from_layout(dx, layout))
    trial.expected["dw"].assert_within(BOUNDS["auto"][FLOAT32], dw)


def test_same_resets_the_dilation():
    x, w = np.float32([[[[1, 2, 3, 4, 5, 6]]]]), np.float32([[[[1, 10, 100]]]])
    dx, dw = phi.conv2d_grad(x, w, np.ones_like(x), [1, 1], [0, 0], "SAME", [1, 2], 1, "NCHW")
    assert_equal(dx.ravel(), [11, 111, 111, 111, 111, 110])
    assert_equal(dw.ravel(), [15, 21, 20])


@pytest.mark.parametrize("name", CONV_SHAPES)
def test_wrt_leaves_none_in_the_place_of_a_convolution_gradient(name):
    layer = Layer(*CONV_SHAPES[name])
    trial, rank = ConvTrial(layer, FLOAT32, integers, {}), len(layer.x) - 2
    arguments = name, trial.x, trial.w, trial.dy, [1] * rank, [0] * rank, "EXPLICIT", [1] * rank, layer.groups, "NCHW"
    dx, no_dw = call_conv_grad(*arguments, wrt=("x",))
    no_dx, dw = call_conv_grad(*arguments, wrt="w")
    assert no_dx is None
    assert no_dw is None
    trial.expected["dx"].assert_within(BOUNDS["auto"][FLOAT32], dx)
    trial.expected["dw"].assert_within(BOUNDS["auto"][FLOAT32], dw)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dy_shape"),
    [
        ((0, 2, 4, 4), (3, 2, 3, 3), (0, 3, 2, 2)),
        ((2, 2, 0, 4), (3, 2, 3, 3), (2, 3, 0, 2)),
        ((2, 0, 4, 4), (3, 0, 3, 3), (2, 3, 2, 2)),
    ],
)
def test_an_input_with_no_elements_gives_zero_gradients(x_shape, w_shape, dy_shape):
    operands = (np.ones(shape, np.float32) for shape in (x_shape, w_shape, dy_shape))
    dx, dw = phi.conv2d_grad(*operands, [1, 1], [0, 0], "EXPLICIT", [1, 1], 1, "NCHW")
    assert dx.dtype == dw.dtype == FLOAT32
    assert dx.shape == x_shape
    assert_equal(dw, np.zeros(w_shape))


@pytest.mark.parametrize(
    ("name", "value"), [("padding_algorithm", "FULL"), ("data_format", "CHWN"), ("paddings", [0, 0, 0])]
)
def test_bad_convolution_attributes(name, value):
    x = np.ones((1, 1, 1, 1))
    valid = {"strides": [1, 1], "paddings": [0, 0], "dilations": [1, 1], "groups": 1}
    valid |= {"padding_algorithm": "EXPLICIT", "data_format": "NCHW"}
    with pytest.raises(ValueError, match=name.removesuffix("s")):
        phi.conv2d_grad(x, x, x, **valid | {name: value})


@pytest.mark.parametrize(("data_layout", "layout"), [((), FIRST), (("NHWC",), LAST), (("NDHWC",), LAST)])
@pytest.mark.parametrize(
    ("paddings", "padding"), [([1, 0, 2], (1, 0, 2)), ([1, 0, 2, 1, 0, 3], ((1, 0), (2, 1), (0, 3)))]
)
def test_columns(rng, paddings, padding, data_layout, layout):
    geometry = {"dilation": (1, 2, 1), "stride": (2, 1, 3), "padding": padding}
    vol = integers(rng, (1, 3, 5, 6, 7))
    expected = reference.vol2col(vol[0], (2, 3, 2), **geometry)
    col, folded = np.full_like(expected, np.nan), np.full_like(to_layout(vol, layout)[0], np.nan)
    assert phi.vol2col(to_layout(vol, layout)[0], [1, 2, 1], [2, 1, 3], paddings, col, *data_layout) is col
    assert_equal(col, expected)
    assert phi.col2vol(col, [1, 2, 1], [2, 1, 3], paddings, folded, *data_layout) is folded
    assert_equal(folded, to_layout(reference.col2vol(col[None], vol.shape[2:], **geometry), layout)[0])


@pytest.mark.parametrize(
    ("axes", "starts", "ends", "decrease_axis", "index"),
    [
        ([0, 2], [1, 2], [3, 4], [], np.s_[1:3, :, 2:4]),
        ([2, 0], [-3, 0], [100, -1], [], np.s_[:-1, :, -3:]),
        ([-2], [2], [3], [], np.s_[:, 2:3]),
        ([1], [-100], [2], [], np.s_[:, :2]),
        ([1], [3], [3], [], np.s_[:, 3:3]),
        ([1], [100], [200], [], np.s_[:, 100:]),
        ([0, 1], [1, 0], [2, 3], [0], np.s_[1, :3]),
        ([0, 2], [-1, 4], [3, 5], [0, 2], np.s_[2, :, 4]),
        ([0, 1, 2], [0, 1, 2], [1, 2, 3], [0, 1, 2], np.s_[0, 1, 2]),
        ([0, 1, 2], [0, 1, 2], [1, 2, 3], [0, 1, 2], np.s_[0, 1, 2, None]),
    ],
    ids=repr,
)
def test_slice_grad(rng, axes, starts, ends, decrease_axis, index):
    x = np.ones((3, 4, 5), np.float32)
    dy = normals(rng, np.shape(x[index]))
    expected = reference.slice_grad(dy, x.shape, index)
    assert_equal(phi.slice_grad(x, dy, axes, starts, ends, [1] * len(axes), decrease_axis), expected)
    assert_equal(phi.slice_grad(x, dy, axes, starts, [0] * len(axes), decrease_axis=decrease_axis), expected)


@pytest.mark.parametrize(
    ("dy_shape", "axes", "starts", "named"),
    [((1, 4), [0, -2], [0, 0], "axes"), ((1, 4), [2], [0], "axes"), ((2, 4), [0], [2], "out_grad|dy")],
    ids=["repeated axis", "axis out of range", "extent past the end"],
)
def test_bad_slices(dy_shape, axes, starts, named):
    with pytest.raises((ValueError, IndexError), match=named):
        phi.slice_grad(np.ones((3, 4)), np.ones(dy_shape), axes, starts, [3] * len(axes))


@pytest.mark.parametrize(("start", "slot"), [(0, 0), (2, 2), (-3, 1), (-100, 0)])
def test_array_slices(start, slot):
    xs = [np.ones(2)] * 4
    expected = np.zeros((4, 2))
    expected[slot] = 5
    assert_equal(np.stack(phi.slice_array_dense_grad(xs, np.full(2, 5.0), [start])), expected)
    expected[slot + 1] = 6
    assert_equal(np.stack(phi.slice_array_grad(xs, [np.full(2, 5.0), np.full(2, 6.0)], [start], [100])), expected)


def test_an_array_slot_past_the_end():
    xs = [np.ones(2)] * 4
    with pytest.raises(IndexError):
        phi.slice_array_dense_grad(xs, xs[0], [4])
    with pytest.raises(IndexError):
        phi.slice_array_grad(xs, xs[:2], [3], [5])


@pytest.mark.parametrize(
    ("data_format", "mode", "alpha_shape", "broadcast_shape"),
    [
        ("NCHW", "all", (1,), (1,)),
        ("NCHW", "channel", (1, 3, 1, 1), (3, 1)),
        ("NCDHW", "channel", (3,), (3, 1)),
        ("AnyLayout", "channel", (3,), (3, 1)),
        ("NHWC", "channel", (1, 1, 1, 4), (4,)),
        ("NDHWC", "channel", (4,), (4,)),
        ("NHWC", "element", (1, 3, 4), (3, 4)),
    ],
    ids=repr,
)
def test_prelu_grad(rng, data_format, mode, alpha_shape, broadcast_shape):
    x, alpha, dy = integers(rng, (2, 3, 4)), integers(rng, alpha_shape), integers(rng, (2, 3, 4))
    expected_dx, expected_dalpha = reference.prelu_grad(x, alpha.reshape(broadcast_shape), dy)
    dx, dalpha = phi.prelu_grad(x, alpha, dy, data_format, mode)
    assert_equal(dx, expected_dx)
    assert_equal(dalpha, expected_dalpha.reshape(alpha_shape))
    no_dx, alone = phi.prelu_grad(x, alpha, dy, data_format, mode, wrt=("alpha",))
    assert no_dx is None
    assert_equal(alone, dalpha)
    assert phi.prelu_grad(x, alpha, dy, data_format, mode, wrt="x")[1] is None


def test_prelu_grad_of_an_input_with_no_elements():
    x = np.ones((2, 3, 0), np.float32)
    dx, dalpha = phi.prelu_grad(x, np.ones(3, np.float32), x, "NCHW", "channel")
    assert dx.shape == x.shape
    assert_equal(dalpha, [0, 0, 0])
