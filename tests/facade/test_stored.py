"""Pickles that an earlier release wrote with stored/write.py still open, and mean the same."""

import pickle
from pathlib import Path

import numpy as np

import convgrad
from support.accuracy import assert_equal

FOLDER = Path(__file__).parents[1] / "stored" / "7b03849"
IDENTITY = np.eye(2, dtype=np.float32)[..., None]


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_a_batch_norm():
    bn, x = load("batch_norm"), np.float32([[[6, 10], [1, 3]]])
    y, _ = convgrad.resnet_unit(x, IDENTITY, bn, mode="infer", eps=0)
    assert_equal(y, [[[3, 7], [5, 17]]])
    convgrad.resnet_unit(x, IDENTITY, bn, momentum=0.5)
    assert_equal(np.stack([bn.mean, bn.var]), [[6, 1], [6, 1.125]])


def test_a_shortcut():
    x, z = np.zeros((1, 2, 2), np.float32), np.arange(10, dtype=np.float32).reshape(1, 2, 5)
    bn = convgrad.BatchNorm.identity(2)
    y, _ = convgrad.resnet_unit(x, IDENTITY, bn, z=z, shortcut=load("shortcut"), mode="infer", eps=0)
    assert_equal(y, [[[1, 6], [167, 323]]])  # of the convolution [[4, 9], [28, 54]]


def test_windows():
    same, uneven = load("windows")
    for window in same, uneven:
        assert (window.kernel, window.stride, window.dilation, window.span) == ((3, 2), (2, 1), (1, 3), (3, 4))
    assert (same.padding((8, 5)), same.output_size((8, 5))) == (((0, 1), (1, 2)), (4, 5))
    assert (uneven.padding((8, 5)), uneven.input_size((4, 4))) == (((1, 0), (0, 2)), (8, 5))
