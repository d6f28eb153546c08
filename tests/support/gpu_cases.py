"""Small calls that between them launch every GPU kernel, each checked against the reference."""

import numpy as np

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import FIRST, FLOAT16, FLOAT32, LAST, Storage, integers
from support.conv_trial import ConvTrial, images_in
from support.layers import Layer
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in


def convolution(layer, dtype, order):
    ConvTrial(layer, dtype, integers, images_in(order)).verify("direct")


def columns():
    vol = Storage(LAST).place(integers(np.random.default_rng(0), (2, 9, 5, 6, 7)))
    col = convgrad.vol2col(vol, 3, stride=(1, 2, 1), padding=1)
    assert_equal(col, reference.vol2col(vol, (3, 3, 3), stride=(1, 2, 1), padding=1))
    folded = convgrad.col2vol(col, vol.shape[2:], stride=(1, 2, 1), padding=1)
    assert_equal(folded, reference.col2vol(col, vol.shape[2:], stride=(1, 2, 1), padding=1))


def slices():
    dy, index = integers(np.random.default_rng(0), (11, 13, 30)), np.s_[::-1, 1::2, 7:37]
    assert_equal(convgrad.slice_grad(dy, (11, 27, 40), index), reference.slice_grad(dy, (11, 27, 40), index))


def prelu():
    rng = np.random.default_rng(0)
    x, alpha, dy = integers(rng, (5, 7, 36)), integers(rng, (1, 7, 1)), integers(rng, (5, 7, 36))
    assert_equal(convgrad.prelu(x, alpha, mode="channel"), reference.prelu(x, alpha))
    gradients = convgrad.prelu_grad(x, alpha, dy, mode="channel")
    for result, expected in zip(gradients, reference.prelu_grad(x, alpha, dy), strict=True):
        assert_equal(result, expected)


def unit():
    UnitTrial(
        Layer((2, 9, 13, 11), (10, 9, 3, 3), padding=1), FLOAT32, "train", "shortcut", unit_images_in(FIRST)
    ).verify("direct")


SMALL_CASES = {
    "columns": columns,
    "slices": slices,
    "prelu": prelu,
    "fma": lambda: convolution(Layer((2, 31, 13, 11), (9, 31, 3, 3), stride=(1, 2), padding=1), FLOAT32, FIRST),
    "mma": lambda: convolution(Layer((2, 32, 13, 11), (16, 32, 3, 3), stride=(1, 2), padding=1), FLOAT16, LAST),
    "depthwise": lambda: convolution(Layer((3, 12, 17, 15), (12, 1, 3, 5), padding=1), FLOAT32, LAST),
    "unit": unit,
}


def sum_far_apart():
    """The bias gradient of five values, 2^30 elements apart in one allocation."""
    from convgrad._gpu.array import DeviceArray
    from convgrad._gpu.runtime.device import open_device

    spread = DeviceArray._new(open_device(), (4 * 2**30 + 1,), FLOAT16)[:: 2**30]
    convgrad.slice_grad(convgrad.cuda.to_device(np.float16([1, 2, 4, 8, 16])), (5,), ..., out=spread)
    return convgrad.conv_grad((5, 1, 1), (1, 1, 1), spread.reshape(5, 1, 1), wrt="bias").get()
