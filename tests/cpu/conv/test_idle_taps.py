"""Taps that read only padding are left out of a strip, or of the whole layer, where dw still gets their zeros."""

import numpy as np
import pytest

import convgrad
from convgrad.ops.explain import _plans
from support.arrays import FLOAT32, FLOAT_TYPES, LAYOUTS, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import Layer
from support.machine import forcing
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
STRIP_LAYERS = {
    "pixel by pixel": Layer((70, 35, 3, 3), (37, 35, 5, 5), padding=2),
    "stride and dilation": Layer((33, 40, 9, 11), (35, 40, 6, 7), (2, 3), ((11, 9), (8, 13)), (3, 2)),
    "stride and dilation with a common factor": Layer((33, 48, 13, 9), (48, 48, 7, 5), (4, 2), (12, 8), 4),
    "outputs that meet no pixel": Layer((64, 33, 4, 3), (34, 33, 7, 6), padding=((9, 0), (1, 8))),
    "many blocks per image": Layer((1, 70, 12, 300), (35, 70, 5, 1), padding=(10, 0), dilation=(5, 1)),
    "volume in groups": Layer((24, 96, 3, 4, 3), (96, 6, 5, 5, 5), padding=2),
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


@pytest.mark.parametrize("variant", ["channel lanes", "group lanes"])
@pytest.mark.parametrize(("turn", "name"), list(enumerate(STRIP_LAYERS)))
def test_strips(turn, name, variant):
    layer = STRIP_LAYERS[name]
    with forcing(variant):
        assert any(plan["panel"].endswith("in strips") for plan in _plans(layer.x, layer.w, **layer.options))
        ConvTrial(layer, FLOAT32, integers, images_in(LAYOUTS[turn % 2])).verify("direct", ("y", "dx"), (2,))
        trial = ConvTrial(layer, FLOAT_TYPES[turn % 4], normals, images_in(LAYOUTS[1]), accumulate=turn % 3 == 0)
        trial.verify("direct", ("y", "dx"), (1, 5))


def test_the_plan_is_that_of_the_taps_that_remain():
    assert _plans((37, 45, 2, 2), (47, 45, 7, 7), padding=3) == _plans((37, 45, 2, 2), (47, 45, 3, 3), padding=1)
