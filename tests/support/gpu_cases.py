"""Small calls that between them launch every GPU kernel, each checked against the reference."""

import numpy as np

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import FIRST, FLOAT16, FLOAT32, LAST, Storage, integers
from support.conv_trial import ConvTrial, images_in
from support.layers import Layer
from support.norm_trial import NormTrial
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in


def ones(*shape, dtype=np.float32):
    return convgrad.cuda.to_device(np.ones(shape, dtype))


def filled(value):
    return convgrad.cuda.to_device(np.full(1000, value, np.float32))


def convolution(layer, dtype, order):
    ConvTrial(layer, dtype, integers, images_in(order)).verify("direct")


def columns(stride):
    vol = Storage(LAST).place(integers(np.random.default_rng(0), (2, 9, 5, 6, 7)))
    col = convgrad.vol2col(vol, 3, stride=stride, padding=1)
    assert_equal(col, reference.vol2col(vol, (3, 3, 3), stride=stride, padding=1))
    folded = convgrad.col2vol(col, vol.shape[2:], stride=stride, padding=1)
    assert_equal(folded, reference.col2vol(col, vol.shape[2:], stride=stride, padding=1))


def slices(dtype, start):
    dy, index = integers(np.random.default_rng(0), (11, 13, 24), dtype), np.s_[::-1, 1::2, start : start + 24]
    assert_equal(convgrad.slice_grad(dy, (11, 27, 40), index), reference.slice_grad(dy, (11, 27, 40), index))


def prelu(dtype, width):
    rng = np.random.default_rng(0)
    x, alpha, dy = (integers(rng, shape, dtype) for shape in ((5, 7, width), (1, 7, 1), (5, 7, width)))
    assert_equal(convgrad.prelu(x, alpha, mode="channel"), reference.prelu(x, alpha))
    gradients = convgrad.prelu_grad(x, alpha, dy, mode="channel")
    for result, expected in zip(gradients, reference.prelu_grad(x, alpha, dy), strict=True):
        assert_equal(result, expected.astype(dtype))


def unit(layer, dtype, order, residual):
    UnitTrial(layer, dtype, "train", residual, unit_images_in(order)).verify("direct")


def norm(groups, dtype, act):
    NormTrial((2, 16, 5, 7), groups, dtype, unit_images_in(LAST), act=act, adds=True).verify()


# The wide ones have the widest tile of the tensor cores, and the widest packs.
SMALL_CASES = {
    "columns": lambda: columns((1, 2, 1)),
    "strided columns": lambda: columns((2, 1, 3)),
    "slices": lambda: slices(FLOAT32, 7),
    "wide slices": lambda: slices(FLOAT16, 8),
    "prelu": lambda: prelu(FLOAT32, 36),
    "wide prelu": lambda: prelu(FLOAT16, 40),
    "fma": lambda: convolution(Layer((2, 31, 13, 11), (9, 31, 3, 3), stride=(1, 2), padding=1), FLOAT32, FIRST),
    "mma": lambda: convolution(Layer((2, 40, 13, 11), (16, 40, 3, 3), stride=(1, 2), padding=1), FLOAT16, LAST),
    "wide mma": lambda: convolution(Layer((1, 72, 9, 7), (120, 72, 1, 2)), FLOAT16, LAST),
    "depthwise": lambda: convolution(Layer((3, 12, 17, 15), (12, 1, 3, 5), padding=1), FLOAT32, LAST),
    "border": lambda: convolution(Layer((2, 3, 4, 7), (9, 3, 3, 3), padding=5, padding_mode="reflect"), FLOAT32, FIRST),
    "stencil": lambda: convolution(Layer((2, 6, 19, 7), (6, 1, 3, 3), padding=1), FLOAT32, LAST),
    "wide stencil": lambda: convolution(Layer((2, 24, 19, 7), (24, 1, 3, 3), padding=1), FLOAT16, LAST),
    "unit": lambda: unit(Layer((2, 9, 13, 11), (10, 9, 3, 3), padding=1), FLOAT32, FIRST, "shortcut"),
    "wide unit": lambda: unit(Layer((2, 8, 5, 6), (16, 8, 1, 1)), FLOAT16, LAST, "added"),
    "batch norm": lambda: norm(0, FLOAT32, "leaky_relu"),
    "wide group norm": lambda: norm(2, FLOAT16, "gelu"),
}


def sum_far_apart():
    """The bias gradient of five values, 2^30 elements apart in one allocation."""
    from convgrad._gpu.array import DeviceArray
    from convgrad._gpu.runtime.device import open_device

    spread = DeviceArray._new(open_device(), (4 * 2**30 + 1,), FLOAT16)[:: 2**30]
    convgrad.slice_grad(convgrad.cuda.to_device(np.float16([1, 2, 4, 8, 16])), (5,), ..., out=spread)
    return convgrad.conv_grad((5, 1, 1), (1, 1, 1), spread.reshape(5, 1, 1), wrt="bias").get()
