"""prelu and prelu_grad."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import convgrad
from support import reference
from support.accuracy import BOUNDS, Expected, assert_equal
from support.arrays import (
    DENSE,
    FIRST,
    FLOAT32,
    FLOAT64,
    FLOAT_TYPES,
    HALF_TYPES,
    LAST,
    LAYOUTS,
    Guarded,
    Storage,
    integers,
    normals,
    to_layout,
)
from support.machine import THREAD_COUNTS, check_everywhere
from support.strategies import float_types, generators, layouts, storages

MODES = ("all", "channel", "element")
MEDIUM_SHAPES = {
    "images": (3, 19, 23, 29),
    "tiny planes": (67, 131, 1, 3),
    "no planes": (1031, 37),
    "three channels": (2, 3, 101, 103),
    "one channel": (5, 1, 3001),
    "many channels": (2, 5003, 2),
    "large sample": (2, 7, 11, 31, 33),
    "many small samples": (7001, 2, 3),
}


def slope_shape(shape, mode):
    """The shape in which alpha broadcasts against a channels-first x."""
    if mode == "element":
        return (1, *shape[1:])
    return tuple(extent if mode == "channel" and axis == 1 else 1 for axis, extent in enumerate(shape))


class PreluTrial:
    """Arrays are held channels-first; `layout` only says how the calls see them."""

    def __init__(self, rng, shape, dtype, mode, values, placed, layout=FIRST, accumulate=False):
        self.placed, self.is_exact, self.layout = placed, values is integers, layout if len(shape) > 1 else FIRST
        self.options = {"mode": mode, "layout": self.layout}
        shapes = {"x": shape, "alpha": slope_shape(shape, mode), "dy": shape}
        x, alpha, dy = (placed.get(name, DENSE).place(values(rng, s, dtype)) for name, s in shapes.items())
        self.x, self.alpha, self.dy = x, alpha, dy
        self.initial = {"d" + name: values(rng, shapes[name], dtype) for name in ("x", "alpha") if accumulate}
        dx, dalpha = reference.prelu_grad(x, alpha, dy)
        x, dy = reference.float64(x), reference.float64(dy)
        expected = {
            "y": Expected(reference.prelu(x, alpha)),
            "dx": Expected(dx),
            "dalpha": Expected(dalpha, lambda: -reference.prelu_grad(x * abs(x), alpha, dy**2)[1]),
        }
        self.expected = {name: e.plus(self.initial.get(name)) for name, e in expected.items()}

    def run(self, wrt):
        guarded = {
            name: Guarded(
                self.expected[name].values.shape, self.x.dtype, self.placed.get(name, DENSE), self.initial.get(name)
            )
            for name in ("y", *("d" + name for name in wrt))
        }
        y, *out = (to_layout(g.array, self.layout) for g in guarded.values())
        x, alpha, dy = (to_layout(array, self.layout) for array in (self.x, self.alpha, self.dy))
        convgrad.prelu(x, alpha, out=y, **self.options)
        convgrad.prelu_grad(x, alpha, dy, wrt=wrt, out=tuple(out), accumulate=bool(self.initial), **self.options)
        return {name: g.take() for name, g in guarded.items()}

    def verify(self, wrt=("x", "alpha"), thread_counts=THREAD_COUNTS):
        def check(results):
            for name, result in results.items():
                if self.is_exact:
                    self.expected[name].assert_exact(result, name)
                else:
                    self.expected[name].assert_within(BOUNDS["direct"][result.dtype], result, name)

        check_everywhere(lambda: self.run(wrt), check, thread_counts)


def images_in(order, **details):
    return dict.fromkeys(("x", "dy", "y", "dx", "alpha", "dalpha"), Storage(order, **details))


@pytest.mark.parametrize("mode", MODES)
@given(dtype=float_types, layout=layouts, accumulate=st.booleans(), rng=generators, data=st.data())
def test_small_integers_give_exact_results(mode, dtype, layout, accumulate, rng, data):
    rank = {"all": 0, "element": 1, "channel": 2}[mode]
    shape = data.draw(array_shapes(min_dims=rank, max_dims=6, max_side=4) | array_shapes(min_dims=2, max_side=20))
    if shape and data.draw(st.integers(0, 9)) == 9:
        shape = (0, *shape[1:])
    placed = images_in(data.draw(layouts))
    if data.draw(st.booleans()):
        placed = {name: data.draw(storages(len(shape), repeats=name in ("x", "alpha", "dy"))) for name in placed}
    wrt = data.draw(st.sampled_from([("x", "alpha"), ("alpha", "x"), ("x",), ("alpha",)]))
    PreluTrial(rng, shape, dtype, mode, integers, placed, layout, accumulate).verify(wrt)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MEDIUM_SHAPES)
def test_medium_shapes(rng, name, mode, order):
    shape = MEDIUM_SHAPES[name]
    PreluTrial(rng, shape, FLOAT32, mode, normals, images_in(order), order).verify()
    turn = list(MEDIUM_SHAPES).index(name) + MODES.index(mode)
    mixed = images_in(order) | {"dy": Storage(LAST if turn % 3 else FIRST), "dalpha": DENSE}
    trial = PreluTrial(rng, shape, FLOAT_TYPES[turn % 4], mode, integers, mixed, accumulate=turn % 5 < 2)
    trial.verify(thread_counts=[7])


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [FLOAT64, *HALF_TYPES], ids=str)
def test_other_types_are_accurate_and_repeatable(rng, dtype, mode, order):
    PreluTrial(rng, MEDIUM_SHAPES["images"], dtype, mode, normals, images_in(order), order).verify()


@pytest.mark.parametrize(
    ("mode", "order", "offset"), [("channel", FIRST, 1), ("channel", LAST, 0), ("element", FIRST, 0)]
)
@pytest.mark.cpu_only
def test_results_larger_than_the_cache(rng, mode, order, offset):
    trial = PreluTrial(rng, (2, 19, 241, 243), FLOAT32, mode, integers, images_in(order, offset=offset))
    trial.verify(thread_counts=[2])


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_in_place(instruction_set, rng, dtype, mode, order):
    trial = PreluTrial(rng, (3, 19, 11, 13), dtype, mode, integers, images_in(order))
    x = trial.x.copy(order="K")
    assert convgrad.prelu(x, trial.alpha, mode=mode, out=x) is x
    trial.expected["y"].assert_exact(x)
    for overwritten in (0, 1):
        x, dy = operands = trial.x.copy(order="K"), trial.dy.copy(order="K")
        dx, dalpha = convgrad.prelu_grad(x, trial.alpha, dy, mode=mode, out=(operands[overwritten], None))
        assert dx is operands[overwritten]
        trial.expected["dx"].assert_exact(dx)
        trial.expected["dalpha"].assert_exact(dalpha)


@pytest.mark.parametrize("mode", MODES)
def test_gradients_match_finite_differences(rng, mode):
    shape, step = (2, 3, 4), 1e-6
    x, alpha, dy = (normals(rng, s, FLOAT64) for s in (shape, slope_shape(shape, mode), shape))
    assert abs(x).min() > step

    def loss(array, index, change):
        before = array[index]
        array[index] += change
        value = np.vdot(convgrad.prelu(x, alpha, mode=mode), dy)
        array[index] = before
        return value

    for array, gradient in zip((x, alpha), convgrad.prelu_grad(x, alpha, dy, mode=mode), strict=True):
        slopes = [(loss(array, i, step) - loss(array, i, -step)) / (2 * step) for i in np.ndindex(array.shape)]
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-8, equal_nan=False)


def test_slopes_follow_the_channel_axis(instruction_set):
    x = np.repeat(np.float32([-1, -2]), 4).reshape(1, 2, 2, 2)
    assert_equal(convgrad.prelu_grad(x, np.float32([0.1, 0.2]), np.ones_like(x), wrt="alpha"), [-4, -8])
    assert_equal(convgrad.prelu_grad(x, np.float32([0.1, 0.2]), np.ones_like(x), wrt="alpha", layout=LAST), [-6, -6])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_one_comparison_decides_at_zero_nan_and_inf(instruction_set, dtype):
    def tiled(*values):
        return np.tile(np.array(values, dtype), (2, 7))

    inf, nan = np.inf, np.nan
    x, dy = tiled(0.0, -0.0, nan, inf, -inf, 3, 3), tiled(4, 4, 4, 4, 4, nan, inf)
    alpha = np.full(x.shape[1], 0.5, dtype)
    assert_equal(convgrad.prelu(x, alpha), tiled(0, 0, nan, inf, -inf, 3, 3))
    dx, dalpha = convgrad.prelu_grad(x, alpha, dy)
    assert_equal(dx, tiled(2, 2, 2, 4, 2, nan, inf))
    assert_equal(dalpha, tiled(0, 0, nan, 0, -inf, 0, 0)[0])


@pytest.mark.parametrize("slope", [np.nan, np.inf])
def test_positive_inputs_never_meet_the_slope(instruction_set, slope):
    x = np.arange(1, 40, dtype=np.float32)
    assert_equal(convgrad.prelu(x, slope), x)
    assert_equal(convgrad.prelu_grad(x, slope, x, wrt="x"), x)


@pytest.mark.parametrize(
    ("alpha_shape", "mode", "meaning"),
    [
        ((), None, "all"),
        ((1,), None, "all"),
        ((1, 1, 1, 1, 1), None, "all"),
        ((6,), None, "channel"),
        ((1, 6, 1, 1), "channel", "channel"),
        ((2, 3), "channel", "channel"),
        ((6, 4), "element", "element"),
        ((1, 6, 4), "element", "element"),
    ],
    ids=repr,
)
def test_shapes_of_alpha(rng, alpha_shape, mode, meaning):
    trial = PreluTrial(rng, (2, 6, 4), FLOAT32, meaning, integers, {})
    alpha = trial.alpha.reshape(alpha_shape).copy(order="F")
    trial.expected["y"].assert_exact(convgrad.prelu(trial.x, alpha, mode=mode))
    dx, dalpha = convgrad.prelu_grad(trial.x, alpha, trial.dy, mode=mode)
    trial.expected["dx"].assert_exact(dx)
    assert_equal(dalpha, trial.expected["dalpha"].values.reshape(alpha_shape))


def test_a_python_float_and_a_rank_0_input():
    assert_equal(convgrad.prelu(np.float32(-4), 0.25), -1)
    dx, dalpha = convgrad.prelu_grad(np.float32(-4), 0.25, np.float32(2))
    assert_equal(dx, 0.5)
    assert_equal(dalpha, -8)


@pytest.mark.parametrize(("name", "axis"), [("NC", 1), ("nc", 1), ("NCL", 1), ("NLC", 2)])
@pytest.mark.cpu_only
def test_layout_names(name, axis):
    x = -np.ones((3,) * len(name))
    assert_equal(convgrad.prelu(x, [1, 2, 3], layout=name), -1 - np.indices(x.shape)[axis])


@pytest.mark.parametrize("order", LAYOUTS)
def test_results_have_the_memory_order_of_x(rng, order):
    x, dy = Storage(order).place(normals(rng, (2, 3, 4, 5))), normals(rng, (2, 3, 4, 5))
    assert convgrad.prelu(x, 0.5).strides == convgrad.prelu_grad(x, 0.5, dy, wrt="x").strides == x.strides


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_16_bit_slope_gradient_goes_unrounded_into_float32(instruction_set, dtype):
    x, out = np.full((1, 2, 4099), -1, dtype), np.full(2, 0.5, np.float32)
    convgrad.prelu_grad(x, np.ones(2, dtype), x, wrt="alpha", out=out, accumulate=True)
    assert_equal(out, [4099.5, 4099.5])
    assert_equal(convgrad.prelu_grad(x, np.ones(2, dtype), x, wrt="alpha", out=out), [4099, 4099])


def test_more_axes_than_one_loop_nest_holds(rng):
    x = integers(rng, (2,) * 18)
    dy = integers(rng, x.shape).T
    np.testing.assert_array_equal(convgrad.prelu_grad(x, 2.0, dy, wrt="x"), np.where(x > 0, dy, 2 * dy))
