"""The bound on memory beyond operands, results and saved state, as the operating system sees it."""

import gc
import sys

import numpy as np
import pytest

import convgrad
from support.footprint import CASES
from support.processes import python_output

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def bytes_over_the_bound(case):
    return int(python_output(f"from support.footprint import *; print(bytes_over_the_bound({case}))"))


@needs_proc
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("name", CASES)
def test_calls_stay_within_the_bound(name):
    assert bytes_over_the_bound(f"CASES[{name!r}]") <= 0


@needs_proc
@pytest.mark.no_sanitizer
def test_the_measurement_notices_a_copy():
    assert bytes_over_the_bound("one_copy") > 0


def test_calls_keep_no_reference_to_their_arrays():
    x, w, y = np.ones((2, 3, 5)), np.ones((3, 3, 1)), np.ones((2, 3, 5))
    before = [sys.getrefcount(array) for array in (x, w, y)]
    convgrad.conv(x, w, out=y)
    convgrad.conv_grad(x, w, y)
    convgrad.prelu_grad(x, 0.5, y)
    convgrad.slice_grad(x, y.shape, ..., out=y)
    convgrad.resnet_unit_grad(convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(3))[1], y)
    with pytest.raises(ValueError, match="out"):
        convgrad.conv(x, w, stride=2, out=y)
    gc.collect()
    assert [sys.getrefcount(array) for array in (x, w, y)] == before
