"""Winograd's method on axes that are long or strided, which it takes in parts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from convgrad.ops.explain import _plans
from support.arrays import FLOAT32, FLOAT64, LAYOUTS, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import PARTED_LAYERS, Layer
from support.machine import forcing
from support.strategies import seeds

FLAT, SQUARE = "winograd F(2, 5)", "winograd F(2x2, 3x3)"


def verify(scheme, layer, dtype, order, seed=0):
    with forcing(scheme):
        assert {plan["algorithm"] for plan in _plans(layer.x, layer.w, **layer.options)} == {scheme}
        ConvTrial(layer, dtype, normals, images_in(order), seed=seed).verify("auto", ("y", "dx", "dw"), (1, 3))


@pytest.mark.parametrize(("taps", "stride"), [(taps, s) for s in (1, 2, 3, 4) for taps in range(s + 1, 13)])
def test_every_length_at_every_phase(taps, stride):
    for before in range(stride):
        layer = Layer((2, 5, 41 + before), (7, 5, taps), stride, ((before + taps // 2, 1),))
        verify(FLAT, layer, FLOAT32, LAYOUTS[before % 2])


@pytest.mark.parametrize("name", PARTED_LAYERS)
def test_parts_are_chosen(instruction_set, name):
    layer = PARTED_LAYERS[name]
    assert all(plan["panel"].endswith("in parts") for plan in _plans(layer.x, layer.w, **layer.options))


@st.composite
def axes(draw):
    stride = draw(st.integers(1, 4))
    taps, dilation = draw(st.integers(stride + 1, 12)), draw(st.integers(1, 3)) if stride == 1 else 1
    padding = draw(st.integers(0, taps)), draw(st.integers(0, taps))
    return (taps - 1) * dilation + stride + draw(st.integers(1, 19)), taps, stride, padding, dilation


@given(st.tuples(axes(), axes()), st.sampled_from([FLOAT32, FLOAT64]), st.sampled_from(LAYOUTS), seeds)
def test_any_two_axes(both, dtype, order, seed):
    size, kernel, stride, padding, dilation = zip(*both, strict=True)
    verify(SQUARE, Layer((2, 17, *size), (19, 17, *kernel), stride, padding, dilation), dtype, order, seed)


@pytest.mark.parametrize("scheme", [FLAT, SQUARE])
def test_dw_ignores_a_fill_value_that_no_window_reads(instruction_set, rng, scheme):
    layer = Layer((2, 17, 7, 12), (19, 17, 3, 3), stride=(1, 2))
    x, w, dy = (normals(rng, shape) for shape in (layer.x, layer.w, layer.y))
    with forcing(scheme):
        clean = convgrad.conv_grad(x, w, dy, wrt="w", **layer.options)
        x[..., -1] = 1e20
        np.testing.assert_array_equal(convgrad.conv_grad(x, w, dy, wrt="w", **layer.options), clean)
