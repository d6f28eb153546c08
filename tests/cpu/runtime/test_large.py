"""Cases that need gigabytes or many seconds, most of them to carry an offset past 2^31."""

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import FLOAT16, FLOAT32, LAYOUTS, Storage, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.footprint import touched
from support.layers import Layer
from support.processes import python_output

pytestmark = pytest.mark.large


def test_columns_with_more_than_2_to_the_31_entries():
    side, modulus = 433, 2039
    vol = np.resize(np.arange(modulus).astype(np.float16), (1, side, side, side))
    col = convgrad.vol2col(vol, 3)
    assert col.size == 2_161_700_757
    for tap in np.ndindex(3, 3, 3):
        window = tuple(slice(start, start + side - 2) for start in tap)
        assert np.array_equal(col[0][tap].view(np.uint16), vol[0][window].view(np.uint16)), tap
    folded = convgrad.col2vol(col, vol.shape[1:])
    overlaps = np.convolve(np.ones(side - 2), np.ones(3))
    for depth in range(side):
        expected = vol[0, depth] * overlaps[depth] * np.outer(overlaps, overlaps)
        assert_equal(folded[0, depth], expected.astype(np.float16), f"plane {depth}")


@pytest.mark.no_sanitizer
def test_a_kernel_whose_column_buffer_would_take_gigabytes():
    x, w = np.ones((1, 1, 76, 76, 76), np.float32), np.ones((1, 1, 25, 25, 25), np.float32)
    assert_equal(convgrad.conv(x, w, algorithm="direct"), np.full((1, 1, 52, 52, 52), 15625))
    np.testing.assert_allclose(convgrad.conv(x, w), 15625, rtol=2e-6)  # by Fourier transforms
    case = f"lambda: convolution(Layer({x.shape}, {w.shape}))"
    assert int(python_output(f"from support.footprint import *; print(bytes_over_the_bound({case}))")) <= 0


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("w_shape", [(2, 32, 1, 2), (32, 32, 3, 3), (32, 2, 1, 2), (32, 1, 3, 3)], ids=str)
def test_convolution_of_images_that_lie_past_2_to_the_31_elements(rng, w_shape, order):
    """Only the first and last images are not zero, so the reference needs only those."""
    ends = Layer((2, 32, 256, 256), w_shape, padding="same")
    x_ends, w, dy_ends = (integers(rng, shape, FLOAT16) for shape in (ends.x, ends.w, ends.y))
    x, dy = touched((1026, *ends.x[1:]), FLOAT16, order), touched((1026, *ends.y[1:]), FLOAT16, order)
    x[...] = dy[...] = 0
    x[[0, -1]], dy[[0, -1]] = x_ends, dy_ends
    options = ends.options | {"algorithm": "direct"}
    assert_equal(convgrad.conv(x, w, **options)[[0, -1]], reference.conv(x_ends, w, **ends.options))
    dx, dw = convgrad.conv_grad(x, w, dy, out=(None, np.empty(w_shape, np.float32)), **options)
    assert_equal(dx[[0, -1]], reference.conv_dx(ends.x, w, dy_ends, **ends.options))
    assert_equal(dw, reference.conv_dw(x_ends, w_shape, dy_ends, **ends.options))
    assert not dx[-2].any()


def test_one_row_of_more_than_2_to_the_31_elements():
    length = 2**31 + 1001
    x = np.full((1, 1, length), -1, np.float16)
    x[..., -3:] = [2, -4, 8]
    y = convgrad.conv(x, np.float16([[[1, 2]]]))
    assert_equal(y[0, 0, -4:], [-3, 3, -6, 12])
    del y
    assert_equal(convgrad.prelu(x, 0.5)[0, 0, -4:], [-0.5, 2, -2, 8])
    dalpha = convgrad.prelu_grad(x, 0.5, x, wrt="alpha", out=np.empty((), np.float32))
    assert dalpha == pytest.approx(length + 13, rel=2e-6)
    assert_equal(convgrad.slice_grad(x, (1, 1, length + 2), np.s_[..., 1:-1])[0, 0, -5:], [-1, 2, -4, 8, 0])


@pytest.mark.parametrize("order", LAYOUTS)
def test_unit_with_more_than_2_to_the_31_outputs(order):
    image = Storage(order).place(np.resize(np.float16([-1, 1]), (1, 2, 256, 256)))
    x, w = np.broadcast_to(image, (1026, *image.shape[1:])), np.full((32, 2, 1, 1), 0.5, np.float16)
    y, saved = convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(32))
    assert_equal(y[-1], np.broadcast_to(image[0, 0] > 0, y.shape[1:]))
    assert convgrad.resnet_unit_grad(saved, y, wrt="bias") == pytest.approx([1026 * 256 * 128] * 32, rel=2e-6)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize(
    "layer",
    [
        Layer((16, 64, 56, 56), (64, 64, 3, 3), padding=1),
        Layer((16, 512, 7, 7), (512, 512, 3, 3), padding=1),
        Layer((16, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        Layer((16, 1024, 14, 14), (256, 1024, 1, 1)),
        Layer((16, 256, 28, 28), (256, 8, 3, 3), padding=1),
        Layer((16, 96, 56, 56), (96, 1, 7, 7), padding=3),
        Layer((2, 32, 48, 48, 48), (32, 32, 3, 3, 3), padding=1),
        Layer((2, 32, 600_000), (32, 32, 3), padding=1),
    ],
    ids=lambda layer: f"{layer.x} {layer.w}",
)
def test_layers_at_the_size_of_real_networks(layer, order):
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    for algorithm in ("direct", "auto"):
        trial.verify(algorithm, ("y", "dx", "dw", "dbias"), thread_counts=[2, 7])
