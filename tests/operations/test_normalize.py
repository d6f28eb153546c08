"""`normalize` against the reference, and against finite differences of itself."""

import copy
import pickle
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from convgrad import BatchNorm, GroupNorm
from support import reference
from support.accuracy import assert_equal, same_bits
from support.arrays import FIRST, FLOAT32, FLOAT64, FLOAT_TYPES, LAST, LAYOUTS, Storage, normals
from support.norm_trial import NormTrial
from support.reference import ACTIVATIONS, CURVES
from support.strategies import float_types, layouts, seeds, storages
from support.unit_trial import IMAGES, MODES, images_in

every_order = pytest.mark.parametrize("order", LAYOUTS)

# The shape and the groups.
MEDIUM = {
    "long planes": ((3, 10, 67, 71), 0),
    "short planes": ((40, 70, 7, 7), 0),
    "tiny planes": ((301, 90, 2, 2), 0),
    "three channels": ((5, 3, 101, 67), 0),
    "one channel": ((3, 1, 40001), 0),
    "no planes": ((333, 300), 0),
    "chunks of groups": ((3, 24, 66, 68), 6),
    "images of odd bits": ((5, 9, 13, 17, 15), 3),
    "one image for the team": ((1, 20, 93, 85), 1),
    "three images for the team": ((3, 6, 22001), 2),
    "instances": ((2, 12, 50, 54), 12),
    "more images than cuts": ((300, 40, 3), 2),
    "groups without planes": ((30, 300), 10),
}


@st.composite
def trials(draw):
    size = draw(st.lists(st.integers(1, 9), max_size=3))
    groups, members = draw(st.integers(1, 6)), draw(st.integers(1, 9))
    per_image = draw(st.booleans())
    # The statistics of a few values are all cancellation.
    batch = draw(st.integers(1, 4)) + (0 if per_image else 16 // prod(size))
    members += 16 // prod(size) if per_image else 0
    shape, dtype = (batch, groups * members, *size), draw(float_types)
    placed = images_in(draw(layouts))
    if draw(st.booleans()):
        placed = {name: draw(storages(len(shape), repeats=dtype == FLOAT64 and name == "z")) for name in IMAGES}
        placed |= {name: draw(storages(1)) for name in ("scale", "bias", "dscale", "dbias")}
    options = {"act": st.sampled_from(ACTIVATIONS), "mode": st.sampled_from(MODES), "layout": layouts, "seed": seeds}
    options |= dict.fromkeys(("adds", "accumulate"), st.booleans())
    return NormTrial(shape, groups * per_image, dtype, placed, **draw(st.fixed_dictionaries(options)))


@given(trials(), st.data())
def test_small_norms(trial, data):
    trial.verify(data.draw(st.none() | st.lists(st.sampled_from(list(trial.inputs)), min_size=1, unique=True)))


@every_order
@pytest.mark.parametrize("act", ["relu", "silu"])
@pytest.mark.parametrize("name", MEDIUM)
def test_every_way_of_cutting(name, act, order):
    turn = list(MEDIUM).index(name) + LAYOUTS.index(order)
    dtype = FLOAT32 if (act == "relu") == turn % 2 else FLOAT_TYPES[turn // 2 % 4]
    NormTrial(*MEDIUM[name], dtype, images_in(order), act=act, adds=turn % 3 == 0).verify()


@every_order
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_every_activation(act, dtype, order):
    NormTrial((2, 6, 13, 11), 0, dtype, images_in(order), act=act, adds=True).verify(thread_counts=[2])
    NormTrial((2, 6, 13, 11), 3, dtype, images_in(order), act=act).verify(thread_counts=[2])


@every_order
@pytest.mark.cpu_only
@pytest.mark.parametrize("groups", [0, 4])
def test_results_larger_than_the_cache(groups, order):
    trial = NormTrial((2, 16, 400, 400), groups, FLOAT32, images_in(order), act="relu", adds=True)
    trial.verify(thread_counts=[2])


def alone(t, act, **options):
    """The activation and its derivative at `t`."""
    y, saved = convgrad.normalize(t[:, None], BatchNorm.identity(1, t.dtype), act=act, mode="frozen", eps=0, **options)
    return y[:, 0], convgrad.normalize_grad(saved, np.ones_like(y), wrt="x")[:, 0]


@pytest.mark.parametrize(("dtype", "bound"), [(FLOAT32, 1e-6), (FLOAT64, 1e-14)], ids=["float32", "float64"])
@pytest.mark.parametrize("act", CURVES)
def test_curves_are_accurate_at_every_point(act, dtype, bound, instruction_set):
    t = np.concatenate([np.linspace(-9, 9, 4001), np.geomspace(1e-30, 1e30, 121), -np.geomspace(1e-30, 1e30, 121)])
    t = t.astype(dtype)
    y, slopes = alone(t, act)
    t, tiny = t.astype(FLOAT64), 8 * np.finfo(dtype).tiny
    room = 1 + np.minimum(t * t / 8, 200)  # the rounding of t * t counts in a far tail
    expected = reference.activate(t, act)
    assert (abs(y - expected) <= bound * room * abs(t if act == "hardswish" else expected) + tiny * (1 + abs(t))).all()
    np.testing.assert_allclose(slopes, reference.derivative(t, None, act), rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("act", "points", "values", "slopes"),
    [
        ("relu", [0, np.inf, -np.inf], [0, np.inf, 0], [0, 1, 0]),
        ("relu6", [0, 6, 5, np.inf], [0, 6, 5, 6], [0, 0, 1, 0]),
        ("leaky_relu", [0, -2, -np.inf], [0, 1, np.inf], [-0.5, -0.5, -0.5]),
        ("hardswish", [-3, 3, 0, np.inf], [0, 3, 0, np.inf], [0, 1, 0.5, 1]),
        ("silu", [0, 1e30, -1e30], [0, 1e30, 0], [0.5, 1, 0]),
    ],
)
def test_kinks_are_pytorchs(act, points, values, slopes, instruction_set):
    for found, expected in zip(alone(np.array(points, FLOAT64), act, slope=-0.5), (values, slopes), strict=True):
        assert_equal(found, np.array(expected, FLOAT64))


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_nan_passes(act, instruction_set):
    y, slopes = alone(np.array([1, np.nan, -1], FLOAT32), act)
    assert np.isnan(y).tolist() == [False, True, False]
    assert np.isnan(slopes).tolist() == [False, act in CURVES, False]


@every_order
def test_a_nan_stays_in_its_image_and_group(order, rng):
    x = normals(rng, (3, 8, 5, 7))
    x[1, 2, 3, 4] = np.nan
    y, saved = convgrad.normalize(Storage(order).place(x), GroupNorm(None, None, 4), act="silu")
    spoilt = np.zeros(x.shape, bool)
    spoilt[1, 2:4] = True
    assert_equal(np.isnan(y), spoilt)
    assert_equal(np.isnan(convgrad.normalize_grad(saved, np.ones_like(x), wrt="x")), spoilt)


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize(("groups", "mode"), [(0, "train"), (0, "frozen"), (2, "frozen")])
def test_gradients_match_finite_differences(groups, mode, act):
    trial, step = NormTrial((2, 4, 3), groups, FLOAT64, {}, act=act, mode=mode, adds=True), 1e-6

    def loss(name, index, change):
        moved = trial.inputs[name].copy()
        moved[index] += change
        return np.vdot(trial.forward(**{name: moved})[0], trial.dy)

    for name, gradient in zip(trial.inputs, convgrad.normalize_grad(trial.forward()[1], trial.dy), strict=True):
        slopes = [(loss(name, i, step) - loss(name, i, -step)) / (2 * step) for i in np.ndindex(gradient.shape)]
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-7, equal_nan=False, err_msg=name)


@every_order
@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("shape", [(4, 6, 40, 50), (200, 20, 3)])
def test_a_large_mean_does_not_cancel(shape, groups, order, rng):
    x = normals(rng, shape) + np.float32(1e4)
    channels = shape[1]
    bn = BatchNorm.identity(channels)
    if groups:
        expected = reference.group_norm(x, bn.scale, bn.bias, groups)
    else:
        expected = reference.batch_norm(x.astype(FLOAT64), bn.scale, bn.bias, bn.mean, bn.var, train=True)
    y, saved = convgrad.normalize(Storage(order).place(x), GroupNorm(None, None, groups) if groups else bn)
    np.testing.assert_allclose(saved.invstd, expected.invstd, rtol=2e-6)
    np.testing.assert_allclose(y, expected.y, rtol=0, atol=1e-5)


def test_a_group_norm_needs_no_parameters(rng):
    x, dy = normals(rng, (2, 2, 6, 9))
    plain = convgrad.normalize(x, GroupNorm(None, None, 3), act="gelu")
    full = convgrad.normalize(x, GroupNorm(np.ones(6), np.zeros(6), 3), act="gelu")
    assert same_bits(plain[0], full[0])
    (dx,) = convgrad.normalize_grad(plain[1], dy)
    assert same_bits(dx, convgrad.normalize_grad(full[1], dy, wrt="x"))
    with pytest.raises(ValueError, match="wrt names 'scale'"):
        convgrad.normalize_grad(plain[1], dy, wrt="scale")


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (0, 4)])
@pytest.mark.parametrize("groups", [0, 2])
def test_empty_input(shape, groups):
    bn = BatchNorm.identity(4)
    y, saved = convgrad.normalize(
        np.ones(shape, FLOAT32), GroupNorm(bn.scale, bn.bias, groups) if groups else bn, act="relu"
    )
    dx, dscale, dbias = convgrad.normalize_grad(saved, y)
    assert y.shape == dx.shape == saved.unpack_mask().shape == shape
    assert [a.tolist() for a in (dscale, dbias, bn.mean, bn.var)] == [[0] * 4] * 3 + [[1] * 4]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda saved: pickle.loads(pickle.dumps(saved))])
@pytest.mark.parametrize("layout", LAYOUTS)
@every_order
def test_a_copy_of_the_state_gives_the_same_gradients(order, layout, duplicate):
    trial = NormTrial((3, 4, 5, 6), 2, FLOAT32, images_in(order), act="relu", layout=layout)
    y, saved = trial.forward()
    for first, second in zip(
        convgrad.normalize_grad(saved, y), convgrad.normalize_grad(duplicate(saved), y), strict=True
    ):
        assert same_bits(first, second)


@pytest.mark.cpu_only
def test_results_follow_x_in_order_and_promote(rng):
    x = Storage(LAST).place(normals(rng, (2, 4, 3, 5)))
    y, saved = convgrad.normalize(x, GroupNorm(None, None, 2), z=np.zeros(x.shape, np.float16), act="silu")
    dx, dz = convgrad.normalize_grad(saved, np.ones(x.shape))
    assert (y.dtype, dx.dtype, y.strides) == (FLOAT32, FLOAT64, x.strides)
    assert np.argmin(dx.strides) == np.argmin(dz.strides) == 1


X = np.ones((2, 4, 3), FLOAT32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": X[0, 0]}, ValueError, r"x has shape \(3,\)"),
        ({"x": X[:, :0], "norm": GroupNorm(None, None, 1), "out": None}, ValueError, "at least one channel"),
        ({"x": X[:1, :, :1], "out": None}, ValueError, "one value per channel"),
        ({"norm": "batch"}, TypeError, "expected a BatchNorm or a GroupNorm"),
        ({"norm": GroupNorm(None, None, 3)}, ValueError, "norm.groups is 3"),
        ({"norm": GroupNorm(None, None, 0)}, ValueError, "norm.groups is 0"),
        ({"norm": GroupNorm(None, None, 2**40)}, ValueError, "norm.groups is 1099"),
        ({"norm": GroupNorm(None, None, 2.0)}, TypeError, "norm.groups"),
        ({"norm": GroupNorm(np.ones(2), None, 2)}, ValueError, "norm.scale has shape"),
        ({"norm": BatchNorm.identity(3)}, ValueError, "norm.scale has shape"),
        ({"z": X[:1]}, ValueError, "z has shape"),
        ({"act": "tanh"}, ValueError, "act is 'tanh'"),
        ({"slope": np.nan}, ValueError, "slope is nan"),
        ({"layout": LAST}, ValueError, "norm.scale has shape"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(change, error, words):
    bn, out = BatchNorm.identity(4), np.full(X.shape, 7, FLOAT32)
    with pytest.raises(error, match=words):
        convgrad.normalize(**{"x": X, "norm": bn, "layout": FIRST, "out": out} | change)
    assert (out == 7).all()
    assert not bn.mean.any()


def test_each_gradient_wants_its_own_state():
    _, saved = convgrad.resnet_unit(X, np.ones((4, 4, 1), FLOAT32), BatchNorm.identity(4))
    with pytest.raises(TypeError, match="second result of normalize"):
        convgrad.normalize_grad(saved, X)
    with pytest.raises(TypeError, match="second result of resnet_unit"):
        convgrad.resnet_unit_grad(convgrad.normalize(X, BatchNorm.identity(4))[1], X)
