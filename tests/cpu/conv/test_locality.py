"""Errors stay in their window: each entry of y and dx answers only to the cells that its formula reads."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from convgrad._cpu.conv import chooser
from convgrad.ops.explain import _plans
from support.accuracy import assert_equal
from support.arrays import FLOAT16, FLOAT32, FLOAT64, FLOAT_TYPES, LAYOUTS, Storage, normals
from support.layers import PARTED_LAYERS, SCHEME_LAYERS, WINOGRAD_LAYERS, Layer
from support.locality import FILTERS, IMAGES, LocalBound
from support.machine import check_everywhere, forcing
from support.reference import per_channel

LAYERS = (
    SCHEME_LAYERS
    | WINOGRAD_LAYERS
    | PARTED_LAYERS
    | {
        "a filter transformed as it is used": Layer((5, 149, 7, 8), (141, 149, 3, 3), padding=1),
        "3x3x3 dilated": Layer((1, 32, 6, 15, 14), (32, 32, 3, 3, 3), padding="same", dilation=2),
        "3x3x1": Layer((1, 32, 22, 19, 2), (32, 32, 3, 3, 1), padding=(1, 1, 0)),
        "many blocks": Layer((1, 32, 70, 90), (32, 32, 3, 3), padding=1),
    }
)
SQUARE = Layer((1, 64, 32, 32), (64, 64, 3, 3), padding=1)


def verify(layer, x, w, dy):
    """Holds y, dx and conv_transpose to the bound, everywhere."""
    forward, backward = LocalBound(x, w, layer.options), LocalBound(dy, w, layer.options, layer.x)
    bias = np.linspace(1, 2, layer.x[1]).astype(w.dtype)

    def run():
        return {
            "y": convgrad.conv(x, w, **layer.options),
            "dx": convgrad.conv_grad(x, w, dy, wrt="x", **layer.options),
            "biased": convgrad.conv_transpose(dy, w, layer.x[2:], bias=bias, **layer.options),
        }

    def check(results):
        forward.assert_holds(results["y"], "y")
        backward.assert_holds(results["dx"], "dx")
        assert (results["biased"] == per_channel(bias, x.ndim))[backward.peaks == 0].all()

    check_everywhere(run, check, thread_counts=(1, 7))


def verify_drawn(layer, image, weights, dtype, order, seed):
    rng = np.random.default_rng(seed)
    power = rng.uniform(1, {FLOAT16: 3, FLOAT64: 200}.get(dtype, 25))
    x, dy = (Storage(order).place(IMAGES[image](rng, shape, power).astype(dtype)) for shape in (layer.x, layer.y))
    w = FILTERS[weights](rng, layer.w) / (np.prod(layer.w[1:]) if dtype == FLOAT16 else 1)
    verify(layer, x, w.astype(dtype), dy)


@given(
    *(st.sampled_from(list(each)) for each in (LAYERS.values(), IMAGES, FILTERS, FLOAT_TYPES, LAYOUTS)), st.integers(0)
)
def test_every_entry_keeps_the_bound(layer, image, weights, dtype, order, seed):
    verify_drawn(layer, image, weights, dtype, order, seed)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("scheme", [*SCHEME_LAYERS, *PARTED_LAYERS])
def test_every_scheme_keeps_the_bound(scheme, dtype):
    layer = LAYERS[scheme]
    with forcing(_plans(layer.x, layer.w, **layer.options)[0]["algorithm"]):  # so many zeros would avert it
        for seed, image in enumerate(["lone pixels", "fill values"]):
            verify_drawn(layer, image, "normal", dtype, LAYOUTS[seed], seed)


@pytest.mark.parametrize("channels", [32, 64, 512])
@pytest.mark.parametrize("weights", ["constant", "one tap"])
def test_equal_terms_keep_the_bound(weights, channels):
    layer = Layer((2, channels, 48, 48), (32, channels, 3, 3), padding=1)
    rng = np.random.default_rng(channels)
    x = Storage(LAYOUTS[1]).place(IMAGES["low steps"](rng, layer.x, 0).astype(FLOAT32))
    w = FILTERS[weights](rng, layer.w)
    w = np.where(w, -w, -1e-9).astype(FLOAT32)  # with no zeros and no positive channel, so that Winograd keeps it
    bound = LocalBound(x, w, layer.options)

    def check(results):
        assert chooser.last_run()["image"].startswith("winograd")
        bound.assert_holds(results["y"], "y")

    check_everywhere(lambda: {"y": convgrad.conv(x, w, padding=1)}, check, thread_counts=(1, 7))


def test_a_hole_in_a_mask_stays_empty(instruction_set):
    x = np.ones(SQUARE.x, np.float32)
    x[..., 9:19, 9:19] = 0
    assert (convgrad.conv(x, np.ones(SQUARE.w, np.float32), padding=1) == 0).sum() == 4096


@pytest.mark.parametrize("variant", [None, "winograd F(4x4, 3x3)"])
def test_the_gradient_of_one_pixel_reaches_nine(instruction_set, rng, variant):
    dy = np.zeros(SQUARE.y, np.float32)
    dy[..., 13, 13] = 1e6
    with forcing(variant):
        reached = convgrad.conv_transpose(dy, normals(rng, SQUARE.w), padding=1).any(axis=(0, 1))
    assert np.argwhere(reached).tolist() == [[row, column] for row in (12, 13, 14) for column in (12, 13, 14)]


@pytest.mark.parametrize("fill", [-9999, 1e20, np.finfo(np.float32).max])
def test_a_fill_value_leaves_its_neighbours_alone(rng, fill):
    layer = Layer((2, 64, 32, 32), SQUARE.w, padding=1)
    x = normals(rng, layer.x)
    x[1, :, 13, 14] = fill
    verify(layer, x, normals(rng, layer.w) / 100, x)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("image", IMAGES)
def test_the_fused_unit_keeps_the_bound(instruction_set, rng, image, order):
    x, dy = (Storage(order).place(IMAGES[image](rng, SQUARE.x, 12).astype(np.float32)) for _ in range(2))
    w, bn = normals(rng, SQUARE.w), convgrad.BatchNorm.identity(64)
    forward = LocalBound(x, w, SQUARE.options)
    plain = {"padding": 1, "act": None, "eps": 0}
    forward.assert_holds(convgrad.resnet_unit(x, w, bn, mode="infer", **plain)[0], "y")
    saved = convgrad.resnet_unit(x, w, bn, mode="frozen", **plain)[1]
    LocalBound(dy, w, SQUARE.options, SQUARE.x).assert_holds(convgrad.resnet_unit_grad(saved, dy, wrt="x"), "dx")
    forward.assert_holds(convgrad.resnet_unit(x, w, bn, padding=1)[1].conv, "saved.conv")


@pytest.mark.parametrize("density", [0.003, 0.1, 1])
@pytest.mark.parametrize("name", [*SCHEME_LAYERS, *PARTED_LAYERS, "3x3 dilated", "3x3x3"])
@pytest.mark.parametrize("backward", [False, True], ids=["y", "dx"])
def test_non_finite_entries_are_those_of_the_plain_sum(rng, backward, name, density):
    layer = LAYERS[name]
    x, w = IMAGES["holes"](rng, layer.y if backward else layer.x, 0).astype(np.float32), normals(rng, layer.w)
    spoilt = rng.random(x[:, -1].shape) < density
    x[:, -1][spoilt] = rng.choice([np.inf, -np.inf, np.inf, np.nan, 1e36], spoilt.sum())
    with np.errstate(invalid="ignore"):
        bound = LocalBound(x, w, layer.options, layer.x if backward else None)
    finite = np.isfinite(bound.exact)

    def check(results):
        assert_equal(results["y"][~finite], bound.exact[~finite], "the non-finite entries")
        assert (np.abs(results["y"][finite] - bound.exact[finite]) <= bound.allowed[finite]).all()

    run = partial(convgrad.conv_transpose, x, w, layer.x[2:]) if backward else partial(convgrad.conv, x, w)
    with forcing(_plans(layer.x, layer.w, **layer.options)[backward]["algorithm"]):  # many an Inf would avert it
        check_everywhere(lambda: {"y": run(**layer.options)}, check)


@pytest.mark.parametrize("scheme", SCHEME_LAYERS)
def test_an_empty_image_does_not_hide_a_non_finite_weight(instruction_set, rng, scheme):
    layer = SCHEME_LAYERS[scheme]
    w = normals(rng, layer.w)
    w[3].flat[4], w[-1].flat[-1] = np.nan, np.inf
    x = np.zeros(layer.x, np.float32)
    with forcing(f"winograd {scheme}"):
        transformed = convgrad.conv(x, w, **layer.options)
    # By default so many zeros go to the plain sum, which may leave out the products with padding.
    unpadded = convgrad.conv(x, w, **layer.options | {"padding": 0})
    for y in (transformed, unpadded):
        assert np.isnan(y[:, [3, -1]]).all()
        assert not np.delete(y, [3, -1], axis=1).any()


def test_an_image_with_many_an_inf_goes_to_the_plain_sum(rng):
    x = normals(rng, (8, *SQUARE.x[1:]))
    x[rng.random(x.shape) < 0.2] = np.inf
    convgrad.conv(x, normals(rng, SQUARE.w), padding=1)
    assert chooser.last_run()["image"].endswith("lanes")
