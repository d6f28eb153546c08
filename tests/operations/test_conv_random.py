"""Small convolutions of every geometry, type, layout and stride pattern."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import convgrad
from support.accuracy import BOUNDS, assert_equal
from support.arrays import FLOAT64, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.strategies import float_types, generators, layers, layouts, seeds, storages

gradient_subsets = st.lists(st.sampled_from(["dx", "dw", "dbias"]), min_size=1, unique=True)


@st.composite
def trials(draw, values, *, strided):
    layer = draw(layers())
    ndim = len(layer.x)
    placed = images_in(draw(layouts))
    if strided:
        # Repeated values are not independent, which the error bounds assume.
        repeats = values is integers
        placed = {name: draw(storages(ndim, repeats=repeats)) for name in ("x", "w", "dy")}
        placed |= {name: draw(storages(ndim)) for name in ("y", "dx", "dw", "transposed")}
        placed |= {"bias": draw(storages(1, repeats=repeats)), "dbias": draw(storages(1))}
    options = {"layout": draw(layouts), "accumulate": draw(st.booleans()), "seed": draw(seeds)}
    return ConvTrial(layer, draw(float_types), values, placed, **options)


@pytest.mark.parametrize("strided", [False, True], ids=["dense", "strided"])
@given(data=st.data(), gradients=gradient_subsets)
def test_small_integers_give_exact_results(strided, data, gradients):
    data.draw(trials(integers, strided=strided)).verify("direct", ("y", *gradients, "transposed"))


@given(trials(normals, strided=True), st.sampled_from(list(BOUNDS)))
def test_random_operands_stay_within_the_bound(trial, algorithm):
    assume(all(expected.is_typical(trial.dtype) for expected in trial.expected.values()))
    trial.verify(algorithm)


@given(layers(), generators)
def test_gradients_are_the_adjoints_of_conv(layer, rng):
    x, w, dy = (integers(rng, shape, FLOAT64) for shape in (layer.x, layer.w, layer.y))
    options = layer.options | {"algorithm": "direct"}
    dx, dw = convgrad.conv_grad(x, w, dy, **options)
    assert np.vdot(convgrad.conv(x, w, **options), dy) == np.vdot(x, dx) == np.vdot(w, dw)
    assert_equal(convgrad.conv_transpose(dy, w, layer.x[2:], **options), dx)
