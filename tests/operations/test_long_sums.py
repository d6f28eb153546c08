"""Sums of so many terms that one running float32 total would miss the bound."""

import numpy as np
import pytest

import convgrad
from convgrad.ops.explain import _plans
from support.accuracy import BOUNDS, Expected
from support.arrays import BFLOAT16, FLOAT32, FLOAT64, LAYOUTS, Storage, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import BORDERS, Layer
from support.machine import check_everywhere
from support.reference import conv_dw, conv_dx, per_channel, prelu_grad
from support.unit_trial import UnitTrial

LONG_SUMS = {
    "dw over one large image": (Layer((1, 4, 523, 531), (17, 4, 1, 2)), ("dw", "dbias")),
    "dw over many small images": (Layer((35003, 5, 3, 3), (16, 5, 2, 2)), ("dw", "dbias")),
    "dw of few channels": (Layer((2, 2, 500_009), (3, 2, 11)), ("dw", "dbias")),
    "dw of a depthwise layer": (Layer((2, 8, 331, 337), (8, 1, 3, 3), padding=1), ("dw", "dbias")),
    "dw of narrow groups": (Layer((1, 32, 140_009), (32, 2, 2)), ("dw", "dbias")),
    "y over many channels": (Layer((1, 140_009, 5), (17, 140_009, 1)), ("y",)),
    "y of few channels over many taps": (Layer((1, 64, 49, 61), (2, 64, 47, 49)), ("y",)),
    "depthwise y over many taps": (Layer((1, 4, 20_031), (4, 1, 20_011)), ("y",)),
    "dx over many channels": (Layer((1, 17, 5), (140_009, 17, 1)), ("dx",)),
}


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", LONG_SUMS)
def test_convolutions(name, order):
    layer, results = LONG_SUMS[name]
    ConvTrial(layer, FLOAT32, normals, images_in(order)).verify("direct", results, thread_counts=[2, 7])


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, BFLOAT16], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 17])
def test_terms_of_one_sign_do_not_stall(instruction_set, channels, dtype, order):
    """Past 2^24, adding 1 to a float32 total changes nothing."""
    count = 2**24 + 2**22 if channels == 1 else 2**18
    x = np.broadcast_to(Storage(order).place(np.ones((1, channels, 4096), dtype)), (count // 4096, channels, 4096))
    dw, dbias = convgrad.conv_grad(x, (channels, 1, 1), x, groups=channels, wrt=("w", "bias"))
    assert np.all(dw == count)
    assert np.all(dbias == count)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("slopes", [1, 3])
def test_prelu_slope_gradient(rng, slopes, order):
    x, dy = (Storage(order).place(normals(rng, (3, 3, 300_007))) for _ in range(2))
    alpha = normals(rng, slopes)
    broadcast = per_channel(alpha, 3)
    expected = Expected(
        prelu_grad(x, broadcast, dy)[1].ravel(), lambda: -prelu_grad(x * abs(x), broadcast, dy**2)[1].ravel()
    )
    check_everywhere(
        lambda: {"dalpha": convgrad.prelu_grad(x, alpha, dy, wrt="alpha")},
        lambda results: expected.assert_within(BOUNDS["direct"][FLOAT32], results["dalpha"]),
    )


@pytest.mark.parametrize("order", LAYOUTS)
def test_batch_statistics(order):
    storages = {name: Storage(order) for name in ("x", "y", "dy", "dx")}
    UnitTrial(Layer((2, 3, 200_003), (2, 3, 1)), FLOAT32, "train", "plain", storages).verify("direct", None, [2, 7])


@pytest.mark.no_sanitizer
@pytest.mark.cpu_only
def test_winograd_filter_gradient_over_ten_million_pixels(rng):
    layer, copies = Layer((1, 32, 32, 32), (32, 32, 3, 3), padding=1), 10_000
    x, dy = normals(rng, layer.x, FLOAT32), normals(rng, layer.y, FLOAT32)
    many_x, many_dy = (np.broadcast_to(image, (copies, *image.shape[1:])) for image in (x, dy))
    assert _plans(many_x, layer.w, padding=1)[-1]["algorithm"].startswith("winograd")
    dw = convgrad.conv_grad(many_x, layer.w, many_dy, padding=1, wrt="w")
    expected = Expected(copies * conv_dw(x, layer.w, dy, **layer.options), None)
    expected.assert_within(BOUNDS["auto"][FLOAT32], dw, "dw")


@pytest.mark.parametrize("mode", BORDERS)
@pytest.mark.parametrize("padding", [(200_000,), (300, 200)], ids=str)
def test_the_adjoint_of_a_wide_border(rng, padding, mode):
    shape, options = (1, 2, *[4, 5][: len(padding)]), {"padding": padding, "padding_mode": mode}
    w = np.ones((2, 1, *[1] * len(padding)), FLOAT32)
    dy = normals(rng, (1, 2, *[length + 2 * cells for length, cells in zip(shape[2:], padding, strict=True)])) + 1
    expected = Expected(conv_dx(shape, w, dy, groups=2, **options))

    def run():
        columns = dy.reshape(1, 2, *w.shape[2:], *dy.shape[2:])
        dx = convgrad.conv_grad(shape, w, dy, groups=2, wrt="x", **options)
        return {"dx": dx, "col2vol": convgrad.col2vol(columns, shape[2:], **options)}

    check_everywhere(run, lambda found: [expected.assert_within(2e-7, found[name], name) for name in found], (1, 3))
