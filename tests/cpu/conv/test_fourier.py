"""Long filters: the Fourier scheme is chosen, and keeps every promise of the plain sum but its exactness."""

from dataclasses import replace

import numpy as np
import pytest

import convgrad
from convgrad.ops.explain import _plans
from support.accuracy import assert_equal
from support.arrays import FLOAT32, FLOAT64, FLOAT_TYPES, LAYOUTS, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import BORDERS, FOURIER_LAYERS, Layer
from support.locality import FILTERS, IMAGES, LocalBound
from support.machine import check_everywhere, forcing

# Small enough for the reference, and for patches of a few cells to fill whole windows. The scheme is forced on them.
STRAINED = {
    "signal": Layer((2, 1, 9001), (1, 1, 6), padding=3),
    "image": Layer((1, 2, 150, 171), (2, 1, 3, 4), padding=((2, 0), (1, 5))),
    "volume": Layer((1, 2, 9, 30, 37), (1, 2, 2, 3, 2)),
}


def algorithms(layer, **options):
    return {plan["algorithm"] for plan in _plans(layer.x, layer.w, **layer.options, **options)}


@pytest.mark.parametrize("name", FOURIER_LAYERS)
def test_long_filters_take_it_unless_told_not_to(instruction_set, name):
    assert algorithms(FOURIER_LAYERS[name]) == {"fourier"}
    assert "fourier" not in algorithms(FOURIER_LAYERS[name], algorithm="direct")


@pytest.mark.parametrize(("turn", "name"), list(enumerate(FOURIER_LAYERS)))
def test_every_result_is_accurate_and_repeatable(turn, name):
    for dtype in FLOAT32, FLOAT_TYPES[turn % 4]:
        ConvTrial(FOURIER_LAYERS[name], dtype, normals, images_in(LAYOUTS[turn % 2]), accumulate=turn > 2).verify(
            "auto"
        )


@pytest.mark.parametrize(("turn", "name"), list(enumerate(FOURIER_LAYERS)))
def test_with_a_border(turn, name):
    layer = replace(FOURIER_LAYERS[name], padding_mode=BORDERS[turn % 4])
    assert "fourier" in algorithms(layer)
    ConvTrial(layer, FLOAT32, normals, images_in(LAYOUTS[turn // 2 % 2])).verify("auto", thread_counts=(1, 3))


@pytest.mark.parametrize("image", IMAGES)
@pytest.mark.parametrize("name", STRAINED)
def test_errors_stay_in_their_window(rng, name, image):
    layer, turn = STRAINED[name], list(IMAGES).index(image) + list(STRAINED).index(name)
    for dtype, power, weights in (FLOAT32, 30.0, turn % 4), (FLOAT64, 250.0, (turn + 1) % 4):
        x, dy = (IMAGES[image](rng, shape, power).astype(dtype) for shape in (layer.x, layer.y))
        w = list(FILTERS.values())[weights](rng, layer.w).astype(dtype)
        bounds = {"y": LocalBound(x, w, layer.options), "dx": LocalBound(dy, w, layer.options, layer.x)}

        def run(x=x, w=w, dy=dy):
            return {"y": convgrad.conv(x, w, **layer.options), "dx": convgrad.conv_transpose(dy, w, **layer.options)}

        with forcing("fourier"):
            check_everywhere(
                run, lambda results, b=bounds: [b[key].assert_holds(results[key], key) for key in b], (1, 3)
            )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("weights", FILTERS)
@pytest.mark.parametrize("name", ["long signal", "wide image", "wide volume"])
def test_a_plateau_just_within_one_level_keeps_the_bound(rng, name, weights, dtype):
    layer = FOURIER_LAYERS[name]
    x, w = np.full(layer.x, 0.99, dtype), FILTERS[weights](rng, layer.w).astype(dtype)
    x[..., -layer.x[-1] // 3 :] /= 63.9
    LocalBound(x, w, layer.options).assert_holds(convgrad.conv(x, w, **layer.options), "y")


def test_silence_stays_silent_and_a_nan_stays_put(instruction_set, rng):
    x, w = normals(rng, (1, 1, 60_000)), normals(rng, (1, 1, 2000))
    x[..., 10_000:20_000], x[..., 30_000], x[..., 50_000] = 0, np.nan, np.inf
    y = convgrad.conv(x, w, [0.5])[0, 0]
    assert_equal(np.flatnonzero(y == 0.5), np.arange(10_000, 18_001))
    assert_equal(np.flatnonzero(~np.isfinite(y)), np.r_[28_001:30_001, 48_001:50_001])


@pytest.mark.parametrize(
    ("image", "weights"), [(1e37, 1e-36), (1e-37, 1e34), (1e-20, 1e-15), (3e38, 1e-4), (1e-42, 1e20)]
)
def test_extreme_magnitudes_do_not_overflow_on_the_way(rng, image, weights):
    layer = FOURIER_LAYERS["long signal"]
    x, w = (
        (rng.uniform(-1, 1, shape) * scale).astype(FLOAT32) for shape, scale in ((layer.x, image), (layer.w, weights))
    )
    LocalBound(x, w, layer.options).assert_holds(convgrad.conv(x, w, **layer.options), "y")


def test_a_non_finite_weight_spoils_its_own_channel(rng):
    layer = FOURIER_LAYERS["long signal"]
    w = normals(rng, layer.w)
    w[1, 0, 7] = np.inf
    y = convgrad.conv(np.zeros(layer.x, FLOAT32), w, **layer.options)
    assert np.isnan(y[:, 1]).all()
    assert not y[:, 0].any()


def test_an_infinite_weight_gives_infinities(rng):
    x, w = normals(rng, (1, 1, 9000)), normals(rng, (1, 1, 1000))
    w[..., 7] = np.inf
    assert_equal(convgrad.conv(x, w), np.inf * x[..., 7:8008])


@pytest.mark.parametrize(
    ("size", "taps", "dtype"), [((128,) * 3, 81, FLOAT64), ((256,) * 3, 61, FLOAT32), ((5000,) * 2, 3001, FLOAT64)]
)
def test_no_filter_is_too_large(size, taps, dtype):
    x, w = (np.broadcast_to(dtype.type(1), (1, 1, *shape)) for shape in (size, [taps] * len(size)))
    plans = _plans(x, w, padding="same")
    assert [plan["algorithm"] for plan in plans] == ["fourier"] * 3
    assert max(plan["scratch"] for plan in plans) < (64 << 20) + 16 * w.nbytes


@pytest.mark.parametrize(
    "layer",
    [
        Layer((1, 2, 97, 100, 100), (1, 2, 67, 70, 70), padding=((3, 9), (0, 0), (0, 0))),
        Layer((1, 1, 1300, 1300), (1, 1, 1001, 1003), padding=5, padding_mode="reflect"),
    ],
    ids=["volume", "image"],
)
def test_a_filter_too_large_for_one_tile_is_taken_in_parts(rng, layer):
    from scipy.signal import fftconvolve

    x, w, dy = (integers(rng, shape, FLOAT32) for shape in (layer.x, layer.w, layer.y))
    padded = np.pad(x[0].astype(float), [(0, 0), *layer.window.padding], layer.padding_mode or "constant")
    assert "in parts" in _plans(x.astype(float), w.astype(float), **layer.options)[-1]["panel"]
    y, (dx, dw) = convgrad.conv(x, w, **layer.options), convgrad.conv_grad(x, w, dy, **layer.options)
    assert_equal(y[0], fftconvolve(padded, np.flip(w[0]).astype(float), "valid").round())
    assert_equal(dw[0], fftconvolve(padded, np.flip(dy[0]).astype(float), "valid").round())
    assert np.vdot(dx.astype(float), x) == np.vdot(y.astype(float), dy)


def test_a_nan_reaches_only_the_taps_that_read_it(rng):
    x, dy = normals(rng, (1, 1, 9000)), normals(rng, (1, 1, 8001))
    x[..., 9] = np.nan
    assert_equal(np.flatnonzero(np.isnan(convgrad.conv_grad(x, (1, 1, 1000), dy, wrt="w"))), np.arange(10))


def test_the_stencil_takes_dw_past_4096_taps():
    layer = Layer((1, 2, 5000), (2, 1, 4100), padding=30)
    with forcing("depthwise row lanes"):
        assert _plans(layer.x, layer.w, **layer.options, algorithm="direct")[-1]["algorithm"].startswith("depthwise")
        ConvTrial(layer, FLOAT32, integers, {}).verify("direct")
