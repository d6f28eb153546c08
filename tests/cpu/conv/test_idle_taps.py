"""Taps that read only padding are left out of the plan, and still get their zeros in dw."""

import numpy as np
import pytest

import convgrad
from convgrad.ops.explain import _plans
from support.arrays import FLOAT32, LAYOUTS, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import Layer
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in

LAYERS = {
    "one pixel": Layer((9, 35, 1, 1), (37, 35, 7, 7), padding=3),
    "dilated past the image": Layer((3, 40, 9, 11), (33, 40, 3, 3), padding=12, dilation=12),
    "3x3 left of 7x7": Layer((37, 45, 2, 2), (47, 45, 7, 7), padding=3),
    "causal": Layer((2, 19, 5), (21, 19, 33), padding=((32, 0),)),
    "padded after": Layer((2, 19, 5), (21, 19, 33), padding=((0, 37),), stride=2),
    "padding that the dilation does not divide": Layer((2, 18, 3, 4), (20, 9, 9, 5), (2, 3), ((13, 12), (7, 6)), 3),
    "no tap meets a pixel": Layer((2, 5, 1), (7, 5, 4), padding=((3, 3),), dilation=2),
    "depthwise volume": Layer((5, 33, 3, 2, 3), (33, 1, 7, 7, 9), padding=(3, 3, 4), stride=(1, 2, 2)),
}


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_results(name, order, accumulate):
    trial = ConvTrial(LAYERS[name], FLOAT32, normals, images_in(order), accumulate=accumulate)
    for results in (("y",), ("dx",), ("dw",), ("dx", "dw", "dbias")):
        trial.verify("auto", results, (1, 3))


@pytest.mark.parametrize("name", ["dilated past the image", "3x3 left of 7x7"])
def test_the_fused_unit(name):
    UnitTrial(LAYERS[name], FLOAT32, "train", "added", unit_images_in(LAYOUTS[0])).verify("auto", thread_counts=(1, 3))


def test_a_strided_dw_is_filled_and_its_neighbours_are_not():
    x, frame = np.ones((2, 3, 1, 1), np.float32), np.full((4, 3, 7, 11), 9, np.float32)
    dw, expected = frame[:, :, 1:6, 9:0:-2], frame.copy()
    expected[:, :, 1:6, 9:0:-2], expected[:, :, 3, 5] = 0, 2
    convgrad.conv_grad(x, np.ones_like(dw), np.ones((2, 4, 1, 1), np.float32), padding=2, wrt="w", out=dw)
    np.testing.assert_array_equal(frame, expected)


def test_the_plan_is_that_of_the_taps_that_remain():
    assert _plans((37, 45, 2, 2), (47, 45, 7, 7), padding=3) == _plans((37, 45, 2, 2), (47, 45, 3, 3), padding=1)
