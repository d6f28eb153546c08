"""Conversions to and from the 16-bit types, on every value that they have."""

import numpy as np
import pytest

import convgrad
from support.accuracy import assert_equal
from support.arrays import BFLOAT16, FLOAT16, HALF_TYPES, LAYOUTS, Storage

pytestmark = [
    pytest.mark.usefixtures("instruction_set"),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


def every_value(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    # The bfloat16 dot-product instruction reads subnormals as zero.
    return np.where(abs(values.astype(np.float32)) < 2.0**-120, dtype.type(0), values)


# 1.5 makes ties of the odd significands; the others make results that overflow or are subnormal in float16.
@pytest.mark.parametrize("factor", [1, 1.5, 1.2421875, 0.046875])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_products_round_to_nearest_even(dtype, factor):
    values = every_value(dtype).reshape(1, 32, 2048)
    product = (values.astype(np.float32) * np.float32(factor)).astype(dtype)
    assert_equal(convgrad.prelu(values, factor), np.where(values > 0, values, product))
    for order in LAYOUTS:
        x = Storage(order).place(values)
        assert_equal(convgrad.conv(x, np.full((32, 1, 1), factor, dtype), groups=32), product)
    y = convgrad.conv(values.reshape(1, 1, -1), np.full((17, 1, 1), factor, dtype))
    assert_equal(y[0, -1], product.ravel())


@pytest.mark.parametrize(("dtype", "large"), [(FLOAT16, 2048), (BFLOAT16, 256)], ids=str)
def test_accumulate_rounds_once(dtype, large):
    """`large + 1` is a tie that rounds back down, so rounding before the last 1 is added loses both."""
    x, w = np.array([[[large] * 37, [1] * 37]], dtype), np.ones((19, 2, 1), dtype)
    y = convgrad.conv(x, w, out=np.ones((1, 19, 37), dtype), accumulate=True, algorithm="direct")
    assert np.all(y == large + 2)
    vol = convgrad.col2vol(x, (38,), out=np.ones((1, 38), dtype), accumulate=True)
    assert np.all(vol[0, 1:-1] == large + 2)


def test_float16_sums_may_pass_its_largest_value_on_the_way():
    x = np.float16([[[60_000], [60_000], [-60_000], [-59_008]]])
    assert_equal(convgrad.conv(x, np.ones((1, 4, 1), np.float16), algorithm="direct"), [[[992]]])
