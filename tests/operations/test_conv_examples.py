"""Convolutions with answers worked out by hand, most of them at a corner where kernels tend to go wrong."""

import numpy as np
import pytest

import convgrad
from support.accuracy import ALGORITHMS, assert_equal
from support.arrays import FLOAT_TYPES, LAST, LAYOUTS, Guarded, Storage

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.fixture(params=LAYOUTS)
def ones(request):
    """Makes float32 ones in each memory order."""
    return lambda *shape: Storage(request.param).place(np.ones(shape, np.float32))


@pytest.fixture(params=ALGORITHMS)
def algorithm(request):
    return request.param


def gradients_of_the_sum(x, w, **options):
    return convgrad.conv_grad(x, w, np.ones_like(convgrad.conv(x, w, **options)), **options)


def test_input_that_the_stride_skips_gets_zero_gradient(ones, algorithm):
    dx, _ = gradients_of_the_sum(ones(1, 9, 32, 32), ones(3, 9, 5, 5), stride=3, padding=1, algorithm=algorithm)
    assert_equal(dx[0, 0, 0, 27:], [6, 3, 3, 3, 0])


def test_stride_above_the_kernel(ones):
    _, dw = gradients_of_the_sum(ones(1, 3, 5, 5, 2), ones(3, 1, 2, 2, 2), stride=(4, 4, 1), padding=1, groups=3)
    assert_equal(dw.reshape(3, 8), [[2, 2, 4, 4, 4, 4, 8, 8]] * 3)


def test_padding_above_the_kernel(ones):
    x, w = ones(1, 1, 2, 2), ones(1, 1, 3, 3)
    assert convgrad.conv(x, w, padding=4).shape == (1, 1, 8, 8)
    dx, dw = gradients_of_the_sum(x, w, padding=4)
    assert_equal(dx, np.full(x.shape, 9))
    assert_equal(dw, np.full(w.shape, 4))


def test_same_padding_with_unequal_dilations(ones):
    y = convgrad.conv(ones(1, 1, 28, 31), ones(1, 1, 3, 5), padding="same", dilation=(2, 3))
    assert y.shape == (1, 1, 28, 31)
    assert (y[0, 0, 0, 0], y[0, 0, 14, 15]) == (6, 15)


def test_same_padding_ignores_the_channel_axis_and_puts_the_odd_cell_after():
    x, w = np.ones((1, 8, 8, 3), np.float32), np.ones((1, 3, 3, 3), np.float32)
    y = convgrad.conv(x, w, stride=2, padding="same", layout=LAST)
    assert_equal(y[0, :, :, 0], 3 * np.outer([3, 3, 3, 2], [3, 3, 3, 2]))


def test_same_padding_honours_dilation():
    y = convgrad.conv(np.float32([[[1, 2, 3, 4, 5, 6]]]), np.float32([[[1, 10, 100]]]), padding="same", dilation=2)
    assert_equal(y.ravel(), [310, 420, 531, 642, 53, 64])


def test_flipped_view():
    x = np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3)[:, :, ::-1, ::-1]
    assert_equal(convgrad.conv(x, np.float32([[[[1, 2], [3, 4]]]])).ravel(), [63, 53, 33, 23])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_empty_batch_has_zero_parameter_gradients(rank, dtype):
    x, w = np.ones((0, 2, *[4] * rank), dtype), np.ones((3, 2, *[3] * rank), dtype)
    y = convgrad.conv(x, w)
    assert y.shape == (0, 3, *[2] * rank)
    assert convgrad.conv_transpose(y, w).shape == x.shape
    dw, dbias = Guarded(w.shape, dtype), Guarded((3,), dtype)
    dx, *_ = convgrad.conv_grad(x, w, y, wrt=("x", "w", "bias"), out=(None, dw.array, dbias.array))
    assert dx.shape == x.shape
    assert_equal(dw.take(), np.zeros(w.shape))
    assert_equal(dbias.take(), np.zeros(3))


def test_float16_bias_gradient_counts_past_2048():
    x, w = np.ones((1, 1, 64, 64), np.float16), np.ones((1, 1, 1, 1), np.float16)
    assert_equal(convgrad.conv_grad(x, w, x, wrt="bias"), [4096])


def test_largest_stride_and_dilation_that_are_allowed():
    largest = 2**31 - 1
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]])
    options = {"stride": largest, "dilation": largest, "padding": [(largest, largest)]}
    assert_equal(convgrad.conv(x, w, **options), [[[10]]])
    dx, dw = gradients_of_the_sum(x, w, **options)
    assert_equal(dx, [[[10, 0, 0]]])
    assert_equal(dw, [[[0, 1, 0]]])
