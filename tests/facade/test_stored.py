"""Pickles that an earlier release wrote with stored/write.py still open, and mean the same."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import convgrad
from support.accuracy import assert_equal

STORED = Path(__file__).parents[1] / "stored"
IDENTITY = np.eye(2, dtype=np.float32)[..., None]

every_release = pytest.mark.parametrize("release", ["7b03849", "a8f2c33"])


def load(release, name):
    return pickle.loads((STORED / release / f"{name}.pickle").read_bytes())


@every_release
def test_a_batch_norm(release):
    bn, x = load(release, "batch_norm"), np.float32([[[6, 10], [1, 3]]])
    y, _ = convgrad.resnet_unit(x, IDENTITY, bn, mode="infer", eps=0)
    assert_equal(y, [[[3, 7], [5, 17]]])
    convgrad.resnet_unit(x, IDENTITY, bn, momentum=0.5)
    assert_equal(np.stack([bn.mean, bn.var]), [[6, 1], [6, 1.125]])


def test_group_norms():
    affine, plain = load("a8f2c33", "group_norms")
    y, _ = convgrad.normalize(np.float32([[1, 5, 9, 1]]), affine, eps=0)
    assert_equal(y, [[-1, 2, 1, 4]])
    assert (plain.scale, plain.bias, plain.groups) == (None, None, 1)
    assert_equal(convgrad.normalize(np.float32([[1, 5, 5, 1]]), plain, eps=0)[0], [[-1, 1, 1, -1]])


@every_release
def test_a_shortcut(release):
    x, z = np.zeros((1, 2, 2), np.float32), np.arange(10, dtype=np.float32).reshape(1, 2, 5)
    bn = convgrad.BatchNorm.identity(2)
    y, _ = convgrad.resnet_unit(x, IDENTITY, bn, z=z, shortcut=load(release, "shortcut"), mode="infer", eps=0)
    assert_equal(y, [[[1, 6], [167, 323]]])  # of the convolution [[4, 9], [28, 54]]


@every_release
def test_windows(release):
    same, uneven = load(release, "windows")
    for window in same, uneven:
        assert (window.kernel, window.stride, window.dilation, window.span) == ((3, 2), (2, 1), (1, 3), (3, 4))
    assert (same.padding((8, 5)), same.output_size((8, 5))) == (((0, 1), (1, 2)), (4, 5))
    assert (uneven.padding((8, 5)), uneven.input_size((4, 4))) == (((1, 0), (0, 2)), (8, 5))


@pytest.mark.parametrize("name", ["batch_norm", "group_norms", "shortcut", "windows"])
def test_a_new_pickle_names_no_inner_module(name):
    """So it will outlive a move of the file that has its class."""
    stored = pickle.dumps(load("a8f2c33", name), protocol=2)
    assert b"cconvgrad\n" in stored
    assert b"cconvgrad." not in stored
