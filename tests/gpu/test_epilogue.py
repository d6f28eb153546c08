"""Each kernel that stores a convolution applies the bias and then the activation."""

import numpy as np
import pytest

import convgrad
from convgrad._activations import ACTIVATIONS
from support import reference
from support.accuracy import BOUNDS, Expected, assert_equal
from support.arrays import BFLOAT16, FIRST, FLOAT16, FLOAT32, FLOAT64, LAST, Storage, integers
from support.layers import Layer

SLOPE = 0.25
DENSE = Layer((2, 9, 7, 11), (10, 9, 3, 2), stride=(1, 2), padding=1)
IN_EIGHTS = Layer((2, 16, 7, 11), (24, 16, 3, 2), stride=(1, 2), padding=1)
DEPTHWISE = Layer((2, 12, 9, 7), (12, 1, 2, 4), padding=1)
STENCIL = Layer((2, 8, 19, 7), (8, 1, 3, 3), padding=1)
STRIDED_STENCIL = Layer((2, 6, 12, 8), (6, 1, 3, 3), stride=2)  # no window reads its last row and column
WRAPPED = Layer((2, 9, 5, 7), (10, 9, 3, 3), padding=2, padding_mode="wrap")

# The layer, its type and order, a smooth activation to try, and the kernels that store y and dx.
PATHS = {
    "fma": (DENSE, FLOAT32, FIRST, "silu", "conv_fma", "conv_fma"),
    "fma in packs": (IN_EIGHTS, FLOAT64, LAST, "gelu", "conv_fma", "conv_fma"),
    "mma": (IN_EIGHTS, BFLOAT16, FIRST, "hardswish", "conv_mma", "conv_mma"),
    "mma in packs": (IN_EIGHTS, FLOAT16, LAST, "gelu", "conv_mma", "conv_mma"),
    "depthwise": (DEPTHWISE, FLOAT32, LAST, "hardswish", "depthwise", "depthwise"),
    "stencil": (STENCIL, FLOAT32, FIRST, "gelu", "stencil", "stencil"),
    "staged stencil": (STENCIL, FLOAT16, LAST, "silu", "stencil", "stencil"),
    "strided stencil": (STRIDED_STENCIL, FLOAT32, LAST, "hardswish", "depthwise", "stencil"),
    "fold": (WRAPPED, FLOAT32, FIRST, "silu", "conv_fma", "fold"),
}


def results_and_references(layer, dtype, order, act, has_bias=True):
    """Of y and dx. The sums are exact, in quarters, and lie on both sides of every kink."""
    rng = np.random.default_rng(0)
    x, y = (Storage(order).place(integers(rng, shape, dtype)) for shape in (layer.x, layer.y))
    w = (integers(rng, layer.w, FLOAT64) / 4).astype(dtype)
    y_bias, x_bias = (integers(rng, shape[1:2], dtype) if has_bias else None for shape in (layer.y, layer.x))
    dx = reference.conv_dx(layer.x, w, y, **layer.options)
    dx += reference.per_channel(reference.float64(x_bias), dx.ndim) if has_bias else 0
    options = layer.options | {"act": act, "slope": SLOPE}
    results = convgrad.conv(x, w, y_bias, **options), convgrad.conv_transpose(y, w, layer.x[2:], bias=x_bias, **options)
    sums = reference.conv(x, w, y_bias, **layer.options), dx
    return zip(results, [Expected(reference.activate(t, act, SLOPE)) for t in sums], strict=True)


def activated(launched):
    return [(launch["name"], launch["ACTIVATION"]) for launch in launched if launch.get("ACTIVATION")]


@pytest.mark.parametrize("has_bias", [True, False], ids=["bias", "no bias"])
@pytest.mark.parametrize("path", PATHS)
def test_a_leaky_relu_is_exact(mirrored, launched, path, has_bias):
    layer, dtype, order, _, *kernels = PATHS[path]
    for result, expected in results_and_references(layer, dtype, order, "leaky_relu", has_bias):
        expected.assert_exact(result)
    assert activated(launched) == [(kernel, ACTIVATIONS["leaky_relu"].code) for kernel in kernels]


@pytest.mark.parametrize("path", PATHS)
def test_a_smooth_activation_is_accurate(mirrored, launched, path):
    layer, dtype, order, act, *kernels = PATHS[path]
    for result, expected in results_and_references(layer, dtype, order, act):
        expected.assert_within(BOUNDS["direct"][dtype], result)
    assert activated(launched) == [(kernel, ACTIVATIONS[act].code) for kernel in kernels]


@pytest.mark.parametrize("path", ["fma", "mma in packs", "depthwise", "strided stencil"])
def test_a_cell_that_no_window_reads_gets_the_activated_bias(mirrored, launched, path):
    layer, dtype, order, *_, kernel = PATHS[path]
    (batch, channels, *_), taps = layer.x, layer.w[2:]
    # One window at stride 2 leaves out the last row and column. The weights would spoil any product with them.
    y, w = Storage(order).place(np.ones((batch, layer.w[0], 1, 1), dtype)), np.full(layer.w, np.inf, dtype)
    bias, size = np.arange(-4.0, channels - 4).astype(dtype), (taps[0] + 1, taps[1] + 1)
    dx = convgrad.conv_transpose(y, w, size, bias=bias, act="leaky_relu", slope=SLOPE, stride=2, groups=layer.groups)
    expected = reference.activate(reference.float64(bias), "leaky_relu", SLOPE)[:, None]
    for unread in dx[..., -1, :], dx[..., :, -1]:
        assert_equal(unread, np.broadcast_to(expected, unread.shape))
    assert not np.isfinite(reference.float64(dx[..., :-1, :-1])).any()
    assert [name for name, _ in activated(launched)] == [kernel]


def test_a_plan_is_not_reused_for_another_activation_or_slope(mirrored):
    x, w = np.float32([[[-4, 8]]]), np.ones((1, 1, 1), FLOAT32)
    for act, slope, expected in (None, 0.5, -4), ("leaky_relu", 0.5, -2), ("leaky_relu", 0.25, -1), ("relu", 0.25, 0):
        assert_equal(convgrad.conv(x, w, act=act, slope=slope), [[[expected, 8]]])
