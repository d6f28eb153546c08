"""The bound on memory beyond operands, results and saved state, as the operating system sees it."""

import gc
import sys

import numpy as np
import pytest

import convgrad
from convgrad.ops.explain import _plans
from support.arrays import BFLOAT16, FLOAT32, FLOAT64, accumulation_type
from support.footprint import CASES, MIB
from support.layers import Layer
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


FAR_REACHING_LAYERS = [
    (Layer((6, 4, 77, 77, 77), (2119, 4, 3, 3, 3), padding=9, dilation=8), FLOAT64),
    (Layer((3, 2727, 80, 80, 80), (17, 2727, 5, 5, 5), padding=1, dilation=8), FLOAT64),
    (Layer((2, 1031, 42, 42, 42), (5, 1031, 3, 3, 3), dilation=8), FLOAT32),
    (Layer((45, 179, 1, 1, 1), (56, 179, 3, 3, 3), padding=15, dilation=8), FLOAT64),
    (Layer((39, 1, 130, 130, 130), (1, 1, 179, 179, 179), padding="same", dilation=2), BFLOAT16),
    (Layer((5, 4, 44, 44, 44), (1, 4, 102, 102, 102), padding="same", dilation=2), FLOAT32),
    (Layer((81, 2, 1, 2, 938), (5, 2, 1, 724, 3), (1596, 1, 1), "same", (2, 1, 1)), FLOAT64),
    (Layer((1, 1, 300, 900, 900), (1, 1, 63, 63, 63), padding="same"), FLOAT32),
    (Layer((1, 2, 10**8), (2, 1, 10**6), padding="same", padding_mode="wrap"), FLOAT64),
    (Layer((8, 900, 256, 256), (900, 1, 31, 31), padding="same"), FLOAT32),
]


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize(("layer", "dtype"), FAR_REACHING_LAYERS)
def test_plans_with_a_far_reach_stay_within_the_bound(instruction_set, layer, dtype, threads):
    w = np.empty(layer.w, dtype)
    with convgrad.threads(threads):
        scratch = max(plan["scratch"] for plan in _plans(layer.x, w, **layer.options))
    assert scratch <= (64 + 4 * threads) * MIB + 16 * w.size * accumulation_type(dtype).itemsize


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
