"""`padding_mode`, against numpy.pad's cells."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from convgrad.ops.explain import _plans
from support import reference
from support.accuracy import assert_equal
from support.arrays import FLOAT32, FLOAT64, HALF_TYPES, LAYOUTS, Guarded, integers, normals, to_layout
from support.conv_trial import IMAGES, ConvTrial, images_in
from support.layers import BORDERS, FAMILY_LAYERS, Layer
from support.machine import check_everywhere
from support.strategies import generators, layers, layouts, seeds, storages, windows

borders, wide_types = st.sampled_from(BORDERS), st.sampled_from([FLOAT32, FLOAT64])
every_border = pytest.mark.parametrize("mode", BORDERS)
LAYERS = FAMILY_LAYERS | {
    "padding wider than the image": Layer((2, 3, 2, 5), (4, 3, 3, 3), padding=((7, 4), (13, 22))),
    "one cell": Layer((1, 2, 1, 1, 3), (2, 1, 2, 3, 2), padding=3),
    "many blocks": Layer((1, 9, 150, 140), (5, 9, 3, 2), stride=(1, 2), padding=((3, 1), (2, 4))),
    "padding over many blocks": Layer((1, 9, 3001), (17, 9, 3), padding=((20_000, 9000),)),
    "depthwise at stride 2": Layer((2, 5, 30, 41), (5, 1, 3, 5), stride=2, padding=2),
}


@given(layers(), borders, wide_types, layouts, st.booleans(), seeds, st.data())
def test_small_layers(layer, mode, dtype, layout, accumulate, seed, data):
    placed = {name: data.draw(storages(len(layer.x))) for name in IMAGES}
    layer = replace(layer, padding_mode=mode)
    ConvTrial(layer, dtype, integers, placed, layout=layout, accumulate=accumulate, seed=seed).verify(
        "direct", None, [2]
    )


@every_border
@pytest.mark.parametrize("name", LAYERS)
def test_every_kernel_family(name, mode):
    layer = replace(LAYERS[name], padding=LAYERS[name].padding or 1, padding_mode=mode)
    order = LAYOUTS[(BORDERS.index(mode) + list(LAYERS).index(name)) % 2]
    ConvTrial(layer, FLOAT32, integers, images_in(order)).verify("direct", thread_counts=[2])
    ConvTrial(layer, FLOAT32, normals, images_in(order)).verify("auto", thread_counts=[1, 7])


@every_border
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_16_bit_types(dtype, mode):
    ConvTrial(replace(LAYERS["stride 2"], padding_mode=mode), dtype, normals, {}, accumulate=True).verify("auto")


@every_border
@pytest.mark.cpu_only
def test_a_16_bit_gradient_is_rounded_once(mode):
    layer = Layer((1, 2, 9, 8), (300, 2, 3, 3), padding=2, padding_mode=mode)
    ConvTrial(layer, HALF_TYPES[1], integers, {}).verify("direct", ["dx", "transposed"])


def verify_columns(rng, shape, kernel, geometry, dtype, layout, storage, accumulate):
    vol = storage.place(integers(rng, shape, dtype))
    expected = reference.vol2col(vol, kernel, **geometry)
    col, initial = integers(rng, expected.shape, dtype), integers(rng, shape, dtype) if accumulate else None
    folded = reference.col2vol(col, shape[2:], **geometry) + (initial if accumulate else 0)

    def run():
        out = Guarded(shape, dtype, storage, initial)
        convgrad.col2vol(
            col, shape[2:], layout=layout, out=to_layout(out.array, layout), accumulate=accumulate, **geometry
        )
        return {"col": convgrad.vol2col(to_layout(vol, layout), kernel, layout=layout, **geometry), "vol": out.take()}

    check_everywhere(
        run, lambda results: (assert_equal(results["col"], expected), assert_equal(results["vol"], folded))
    )


@given(windows(), borders, wide_types, layouts, generators, st.booleans(), st.data())
def test_small_columns(window, mode, dtype, layout, rng, accumulate, data):
    size, kernel, geometry = window
    shape, storage = (2, 3, *size), data.draw(storages(2 + len(size)))
    verify_columns(rng, shape, kernel, geometry | {"padding_mode": mode}, dtype, layout, storage, accumulate)


@every_border
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [((300, 401), 1, 2), ((5, 3), (2, 1), 17), ((70, 900), (3, 19), 25)]
)
def test_columns_over_many_blocks_and_wide_padding(rng, size, stride, padding, mode):
    geometry = {"stride": stride, "padding": padding, "padding_mode": mode}
    verify_columns(rng, (1, 2, *size), (3, 4), geometry, FLOAT32, LAYOUTS[0], images_in(LAYOUTS[0])["x"], False)


@pytest.mark.parametrize(("name", "same"), [("constant", "zeros"), ("replicate", "edge"), ("CIRCULAR", "wrap")])
def test_other_spellings(name, same):
    vol = np.arange(1, 4, dtype=np.uint8)[None]
    expected = np.pad(vol[0], 4, "constant" if same == "zeros" else same)
    assert_equal(convgrad.vol2col(vol, (1,), padding=4, padding_mode=name).ravel(), expected)


@pytest.mark.parametrize(
    ("length", "mode", "error", "words"),
    [
        (3, "mirror", ValueError, "'reflect'"),
        (3, None, TypeError, "padding_mode is None"),
        (0, "edge", ValueError, "length 0"),
    ],
)
def test_bad_borders_are_refused(length, mode, error, words):
    out = np.full((1, 1, length + 2), 7.0)
    with pytest.raises(error, match=words):
        convgrad.conv(np.ones((1, 1, length)), np.ones((1, 1, 1)), padding=1, padding_mode=mode, out=out)
    assert (out == 7).all()


@given(borders, generators, st.data())
def test_strides_dilations_and_padding_far_beyond_the_image(mode, rng, data):
    spacing = data.draw(st.integers(1, 12))
    size, taps, outputs = (data.draw(st.integers(1, most)) for most in (6, 4, 4))
    stride, dilation = (spacing * data.draw(st.integers(1, 9)) for _ in range(2))
    spare = max((outputs - 1) * stride + (taps - 1) * dilation + 1 - size, 0) + data.draw(st.integers(0, stride - 1))
    before = data.draw(st.integers(0, spare))
    layer = Layer((1, 2, size), (3, 2, taps), stride, ((before, spare - before),), dilation, mode)
    x, w, dy = (integers(rng, shape) for shape in (layer.x, layer.w, layer.y))
    dx, dw = convgrad.conv_grad(x, w, dy, **layer.options)
    assert_equal(convgrad.conv(x, w, **layer.options), reference.conv(x, w, **layer.options))
    assert_equal(dx, reference.conv_dx(layer.x, w, dy, **layer.options))
    assert_equal(dw, reference.conv_dw(x, layer.w, dy, **layer.options))
    columns = convgrad.vol2col(x, (taps,), **layer.geometry)
    assert_equal(np.einsum("oct,nctp->nop", w, columns), reference.conv(x, w, **layer.options))
    assert_equal(convgrad.col2vol(np.einsum("oct,nop->nctp", w, dy), (size,), **layer.geometry), dx)


@pytest.mark.cpu_only
@every_border
def test_padding_that_no_tap_reads_is_not_walked(mode):
    options = {"padding": 2**20, "dilation": 2**20, "padding_mode": mode}
    assert max(plan["tasks"] for plan in _plans((1, 1, 32, 32), (1, 1, 3, 3), **options)) <= 8
    x = np.ones((1, 1, 32, 32), FLOAT32)
    assert convgrad.conv_grad(x, np.ones((1, 1, 3, 3), FLOAT32), x, wrt="x", **options).sum() == 9 * x.size
