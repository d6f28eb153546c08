"""Norms of values whose squares overflow or underflow, of equal values, and of NaN."""

import numpy as np
import pytest

import convgrad
from convgrad import BatchNorm, GroupNorm
from support.accuracy import assert_equal
from support.arrays import FLOAT32, FLOAT64, LAYOUTS, Storage, normals

SHAPE = (6, 4, 19, 21)
IDENTITY = np.eye(4).reshape(4, 4, 1, 1)


def both_passes(kind, x, dy, bn=None, **options):
    """y, dx and dscale."""
    bn = bn or BatchNorm.identity(4, FLOAT64)
    if kind == "unit":
        y, saved = convgrad.resnet_unit(x, IDENTITY.astype(x.dtype), bn, **{"act": None} | options)
        return y, *convgrad.resnet_unit_grad(saved, dy, wrt=("x", "scale"))
    y, saved = convgrad.normalize(x, bn if kind == "batch" else GroupNorm(bn.scale, bn.bias, 2), **options)
    return y, *convgrad.normalize_grad(saved, dy, wrt=("x", "scale"))


@pytest.mark.parametrize(
    ("dtype", "power"), [(FLOAT32, 64), (FLOAT32, 120), (FLOAT32, -90), (FLOAT64, 900), (FLOAT64, -700)]
)
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("kind", ["batch", "group", "unit"])
def test_the_scale_of_x_does_not_matter(instruction_set, rng, kind, order, dtype, power):
    x = Storage(order).place(normals(rng, SHAPE, dtype) + 3)
    dy = x + normals(rng, SHAPE, dtype)
    expected = both_passes(kind, x, dy, eps=0)
    y, dx, dscale = both_passes(kind, np.ldexp(x, power), dy, eps=0)
    for found, wanted in zip((y, np.ldexp(dx, power), dscale), expected, strict=True):
        assert np.linalg.norm(found - wanted) < 20 * np.finfo(dtype).eps * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", ["batch", "unit"])
def test_a_large_running_variance(rng, kind):
    x, bn = normals(rng, SHAPE) * FLOAT32.type(1e25), BatchNorm.identity(4, FLOAT64)
    both_passes(kind, x, x, bn)
    np.testing.assert_allclose(bn.var, 0.1 * x.astype(float).var((0, 2, 3), ddof=1), rtol=1e-5)


@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize(
    ("dtype", "value"), [(FLOAT32, 0), (FLOAT32, 1.1e20), (FLOAT32, 1e30), (FLOAT32, -3e38), (FLOAT64, 1e300)]
)
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("kind", ["batch", "group", "unit"])
def test_equal_values_have_no_variance(instruction_set, rng, kind, order, dtype, value, eps):
    x, bn = Storage(order).place(np.full(SHAPE, value, dtype)), BatchNorm.identity(4, FLOAT64)
    y, dx, dscale = both_passes(kind, x, normals(rng, SHAPE, dtype), bn, eps=eps)
    assert not y.any()
    assert not dscale.any()
    assert np.isfinite(dx).all()
    assert_equal(bn.var, np.full(4, 1 if kind == "group" else 0.9))


@pytest.mark.parametrize(("act", "derivative"), [("relu", 1), ("relu6", 0), ("leaky_relu", 0.25)])
@pytest.mark.parametrize("dtype", [FLOAT32, np.float16])
def test_the_derivative_at_a_nan_is_pytorchs(instruction_set, dtype, act, derivative):
    x = np.full(SHAPE, np.nan, dtype)
    saved = convgrad.normalize(x, BatchNorm.identity(4), mode="frozen", act=act, slope=0.25, eps=0)[1]
    assert_equal(convgrad.normalize_grad(saved, np.ones_like(x), wrt="x"), np.full(SHAPE, derivative))
