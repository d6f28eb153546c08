"""Where a NaN or an Inf in a convolution's operands ends up."""

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import ALGORITHMS, BOUNDS, assert_equal
from support.arrays import FLOAT32, FLOAT_TYPES, LAYOUTS, Storage, normals
from support.conv_trial import expected_dx, expected_y
from support.layers import FAMILY_LAYERS, MEDIUM_LAYERS, Layer
from support.machine import check_everywhere

CASES = [(name, FLOAT32) for name in MEDIUM_LAYERS] + [
    (name, dtype) for name in FAMILY_LAYERS for dtype in FLOAT_TYPES if dtype != FLOAT32
]


def spoil(rng, clean):
    """A copy with a few non-finite entries, the first and last among them, and a mask of where they are."""
    places = [0, clean.size - 1, *rng.choice(clean.size, 3)]
    spoiled = clean.copy()
    spoiled.ravel()[places] = [np.nan, np.inf, -np.inf, np.nan, np.inf]
    return spoiled, ~np.isfinite(spoiled)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_they_reach_exactly_the_entries_that_depend_on_them(rng, name, dtype):
    layer = MEDIUM_LAYERS[name]
    options = layer.options
    clean_x, w, clean_dy = (normals(rng, shape, dtype) for shape in (layer.x, layer.w, layer.y))
    (x, bad_x), (dy, bad_dy) = spoil(rng, clean_x), spoil(rng, clean_dy)
    reached = {
        "y": reference.conv(bad_x, np.ones(layer.w), **options) > 0,
        "dx": reference.conv_dx(layer.x, np.ones(layer.w), bad_dy, **options) > 0,
        "dbias": reference.sum_per_channel(bad_dy) > 0,
    }
    with np.errstate(invalid="ignore"):
        reached_dw = ~np.isfinite(reference.conv_dw(x, layer.w, dy, **options))
    untouched = {
        "y": expected_y(clean_x, w, options).where(~reached["y"]),
        "dx": expected_dx(layer.x, w, clean_dy, options).where(~reached["dx"]),
    }

    def verify(x, dy, algorithm):
        def run():
            gradients = convgrad.conv_grad(x, w, dy, wrt=("x", "w", "bias"), algorithm=algorithm, **options)
            y = convgrad.conv(x, w, algorithm=algorithm, **options)
            return dict(zip(("y", "dx", "dw", "dbias"), (y, *gradients), strict=True))

        def check(results):
            for result, mask in reached.items():
                assert_equal(~np.isfinite(results[result]), mask, f"the non-finite part of {result} ({algorithm})")
            for result, expected in untouched.items():
                expected.assert_within(BOUNDS[algorithm][dtype], results[result][~reached[result]], result)
            assert not np.isfinite(results["dw"][reached_dw]).any()

        check_everywhere(run, check, thread_counts=[2])

    for order in LAYOUTS:
        for algorithm in ALGORITHMS:
            verify(Storage(order).place(x), Storage(order).place(dy), algorithm)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_a_non_finite_filter_tap_is_never_lost(rng, name, order):
    layer = FAMILY_LAYERS[name]
    x, dy = (Storage(order).place(normals(rng, shape)) for shape in (layer.x, layer.y))
    w, bad_w = spoil(rng, normals(rng, layer.w))
    reached_y = reference.conv(np.ones(layer.x), bad_w, **layer.options) > 0
    reached_dx = reference.conv_dx(layer.x, bad_w, np.ones(layer.y), **layer.options) > 0

    def run():
        results = {}
        for algorithm in ALGORITHMS:
            options = layer.options | {"algorithm": algorithm}
            results[f"y, {algorithm}"] = convgrad.conv(x, w, **options)[reached_y]
            results[f"dx, {algorithm}"] = convgrad.conv_grad(x, w, dy, wrt="x", **options)[reached_dx]
        return results

    def check(results):
        assert not [name for name, result in results.items() if np.isfinite(result).any()]

    check_everywhere(run, check, thread_counts=[2])


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_inf_in_the_last_pixel_stays_in_its_corner(instruction_set, rng, algorithm, order, padding):
    x = np.zeros((1, 64, 8, 8), np.float32)
    x[0, :, -1, -1] = np.inf
    w = rng.uniform(0.5, 1, (64, 64, 3, 3)).astype(np.float32)
    y = convgrad.conv(Storage(order).place(x), w, padding=padding, algorithm=algorithm)
    corner = np.zeros(y.shape, bool)
    corner[..., -1 - padding :, -1 - padding :] = True
    assert_equal(~np.isfinite(y), corner)
    assert not y[~corner].any()


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_a_zero_filter_does_not_hide_a_nan(instruction_set, name, order):
    layer = FAMILY_LAYERS[name]
    x = Storage(order).place(np.full(layer.x, np.nan, np.float32))
    assert np.isnan(convgrad.conv(x, np.zeros(layer.w, np.float32), **layer.options)).all()


SKIPPING_LAYERS = {
    "after the last window": Layer((1, 1, 8), (1, 1, 3), stride=3),
    "a row and a column": Layer((2, 19, 12, 14), (21, 19, 3, 3), stride=2),
    "depthwise": Layer((2, 16, 12, 14), (16, 1, 3, 3), stride=2),
    "5x5 in parts": Layer((2, 48, 44, 46), (48, 48, 5, 5), stride=2),
    "between dilated taps": Layer((1, 3, 20, 6), (5, 3, 3, 1), dilation=(8, 1)),
    "stride and dilation": Layer((1, 3, 23, 24), (3, 1, 3, 2), stride=(2, 3), dilation=(3, 4), padding=(1, 0)),
    "under a border": Layer((1, 2, 12), (2, 2, 2), stride=4, dilation=5, padding=((1, 0),), padding_mode="reflect"),
}


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", SKIPPING_LAYERS)
def test_a_cell_that_no_window_reads_has_no_gradient_under_a_nan_weight(rng, name, order):
    layer = SKIPPING_LAYERS[name]
    x, dy = (Storage(order).place(normals(rng, shape)) for shape in (layer.x, layer.y))
    w = np.full(layer.w, np.nan, FLOAT32)
    is_read = reference.conv_dx(layer.x, np.ones(layer.w), np.ones(layer.y), **layer.options) > 0
    assert not is_read.all()

    def run():
        alone = convgrad.conv_grad(x, w, dy, wrt="x", **layer.options)
        return {"alone": alone, "with dw": convgrad.conv_grad(x, w, dy, **layer.options)[0]}

    check_everywhere(run, lambda found: [assert_equal(dx, np.where(is_read, np.nan, 0)) for dx in found.values()])
