"""Complex convolutions, against the real reference on their parts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from support import reference
from support.accuracy import assert_equal
from support.arrays import FLOAT64, integers
from support.layers import BORDERS
from support.strategies import generators, layers

X, W = np.ones((1, 2, 5), np.complex64), np.ones((3, 2, 2), np.complex64)


def bilinear(function, first, second):
    return sum(
        unit * other * function(a, b)
        for a, unit in ((first.real, 1), (first.imag, 1j))
        for b, other in ((second.real, 1), (second.imag, 1j))
    )


@given(layers(), st.sampled_from(["c8", "c16"]), st.sampled_from(["zeros", *BORDERS]), generators, st.data())
def test_any_operands_may_be_complex(layer, dtype, mode, rng, data):
    def drawn(shape, is_complex=True):
        values = (integers(rng, shape, FLOAT64) + 1j * integers(rng, shape, FLOAT64)).astype(dtype)
        return values if is_complex else values.real.copy()

    kinds = data.draw(st.tuples(*[st.booleans()] * 3).filter(any))
    x, w, dy = map(drawn, (layer.x, layer.w, layer.y), kinds)
    options, accumulate = layer.options | {"padding_mode": mode}, data.draw(st.booleans())
    plain = options | {"algorithm": "direct"}
    dx = bilinear(lambda a, b: reference.conv_dx(layer.x, a, b, **options), w.conj(), dy)
    dw = bilinear(lambda a, b: reference.conv_dw(a, layer.w, b, **options), x.conj(), dy)
    before = [drawn(shape) for shape in (layer.x, layer.w, layer.w[:1])]
    out = tuple(map(np.copy, before))
    convgrad.conv_grad(x, w, dy, wrt=("x", "w", "bias"), out=out, accumulate=accumulate, **plain)
    for result, initial, expected in zip(out, before, (dx, dw, reference.sum_per_channel(dy)), strict=True):
        assert_equal(result, expected + accumulate * initial)
    if kinds[0] or kinds[1]:
        bias = drawn(layer.w[:1], data.draw(st.booleans()))
        y = convgrad.conv(x, w, bias, **plain)
        assert y.dtype == dtype
        assert_equal(
            y, bilinear(lambda a, b: reference.conv(a, b, **options), x, w) + reference.per_channel(bias, y.ndim)
        )
    if kinds[1] or kinds[2]:
        assert_equal(convgrad.conv_transpose(dy, w, layer.x[2:], **plain), dx)


def test_long_filters_and_shapes_for_operands(rng):
    x, w, dy = (rng.standard_normal((1, 1, n, 2)).view(complex)[..., 0] for n in (9000, 1000, 8001))
    y = convgrad.conv(x, w)
    np.testing.assert_allclose(y[0, 0], np.convolve(x[0, 0], w[0, 0, ::-1], "valid"), rtol=0, atol=1e-11)
    assert np.vdot(dy, y) == pytest.approx(np.vdot(convgrad.conv_grad(x.shape, w, dy, wrt="x"), x))
    assert np.vdot(dy, y) == pytest.approx(np.vdot(convgrad.conv_grad(x, w.shape, dy, wrt="w"), w))


@pytest.mark.parametrize(("other", "result"), [("f2", "c8"), ("f8", "c16"), ("u1", "c8"), ("i8", "c16"), (">c8", "c8")])
def test_promotion(other, result):
    y = convgrad.conv(1j * X, W.real.astype(other))
    assert y.dtype == result
    assert (y == 4j).all()


def test_what_is_refused_writes_nothing():
    dx, buffer = np.full(X.shape, 7, X.dtype), np.full((1, 2, 5), 7, X.dtype)
    with pytest.raises(ValueError, match='out for "w" is complex64 of shape'):
        convgrad.conv_grad(X, W, convgrad.conv(X, W), out=(dx, W[:1].copy()))
    with pytest.raises(TypeError, match='out for "w" is float32'):
        convgrad.conv_grad(X, W, convgrad.conv(X, W), out=(dx, W.real.copy()))
    with pytest.raises(ValueError, match="out shares memory with x"):
        convgrad.conv(buffer.imag, W[:2, :, :1], out=buffer)
    with pytest.raises(TypeError, match="complex64 or complex128"):
        convgrad.conv(X, W.astype(np.clongdouble))
    assert (dx == 7).all()
    assert (buffer == 7).all()
