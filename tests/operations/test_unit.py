"""The fused unit against the reference, and against finite differences of itself."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convgrad
from support.accuracy import ALGORITHMS, BOUNDS, assert_equal
from support.arrays import FIRST, FLOAT32, FLOAT64, FLOAT_TYPES, LAST, LAYOUTS, Storage
from support.layers import FAMILY_LAYERS, MEDIUM_LAYERS, STREAMING_LAYERS, Layer
from support.reference import ACTIVATIONS
from support.strategies import float_types, layers, layouts, seeds, storages
from support.unit_trial import IMAGES, MODES, RESIDUALS, UnitTrial, images_in, shortcut_for

every_order = pytest.mark.parametrize("order", LAYOUTS)
VARIANTS = list(product(MODES, RESIDUALS))


@st.composite
def trials(draw, activations=("relu", None)):
    # Normalising undoes a filter's scale, so the gradient of a filter with one weight is all cancellation.
    layer = draw(layers(well_covered=True).filter(lambda layer: prod(layer.w[1:]) >= 3))
    dtype, mode, residual = draw(float_types), draw(st.sampled_from(MODES)), draw(st.sampled_from(RESIDUALS))
    if residual == "shortcut":
        sizes = {"channels": st.integers(3, 18), "kernel": st.integers(1, 2), "stride": st.integers(1, 2)}
        residual = shortcut_for(layer, **draw(st.fixed_dictionaries(sizes)))
    placed = images_in(draw(layouts))
    if draw(st.booleans()):
        repeats = dtype == FLOAT64 and mode != "train"
        placed = {name: draw(storages(len(layer.x), repeats=repeats and name in ("z", "dy"))) for name in IMAGES}
        placed |= {name: draw(storages(len(layer.x))) for name in ("w", "dw")}
        placed |= {name: draw(storages(1)) for name in ("scale", "bias_z", "running", "dscale", "dbias")}
    options = {
        "act": st.sampled_from(activations),
        "layout": layouts,
        "accumulate": st.booleans(),
        "seed": seeds,
        "momentum": st.sampled_from([0.9, 0.0, 0.25, 1.0]),
        "eps": st.sampled_from([1e-5, 0.1]),
    }
    return UnitTrial(layer, dtype, mode, residual, placed, **draw(st.fixed_dictionaries(options)))


@given(trials(), st.sampled_from(list(BOUNDS)), st.data())
def test_small_units(trial, algorithm, data):
    wrt = data.draw(st.none() | st.lists(st.sampled_from(list(trial.inputs)), min_size=1, unique=True).map(tuple))
    trial.verify(algorithm, wrt)


@every_order
@pytest.mark.parametrize("name", MEDIUM_LAYERS)
def test_training_on_every_medium_layer(name, order):
    UnitTrial(MEDIUM_LAYERS[name], FLOAT32, "train", "added", images_in(order)).verify("auto", thread_counts=[2])


@every_order
@pytest.mark.parametrize("name", MEDIUM_LAYERS)
def test_inference_on_every_medium_layer(name, order):
    UnitTrial(MEDIUM_LAYERS[name], FLOAT32, "infer", "added", images_in(order)).verify("auto", thread_counts=[2])


@every_order
@pytest.mark.parametrize(("mode", "residual"), VARIANTS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_every_variant_on_every_kernel_family(name, mode, residual, order):
    # The remaining choices take turns, so that each meets every family and every variant.
    turn = list(FAMILY_LAYERS).index(name) + VARIANTS.index((mode, residual)) + LAYOUTS.index(order)
    act, algorithm = (None if turn % 5 == 0 else "relu"), ("direct" if turn % 3 == 0 else "auto")
    trial = UnitTrial(FAMILY_LAYERS[name], FLOAT_TYPES[turn % 4], mode, residual, images_in(order), act=act)
    trial.verify(algorithm, thread_counts=[2])


@every_order
@pytest.mark.parametrize(("mode", "residual"), VARIANTS)
@pytest.mark.parametrize("act", ACTIVATIONS[2:])
def test_every_activation_in_every_variant(act, mode, residual, order):
    turn = ACTIVATIONS.index(act) + VARIANTS.index((mode, residual)) + 3 * LAYOUTS.index(order)
    layer = list(FAMILY_LAYERS.values())[turn % len(FAMILY_LAYERS)]
    UnitTrial(layer, FLOAT_TYPES[turn % 4], mode, residual, images_in(order), act=act).verify("auto", thread_counts=[2])


@given(trials(ACTIVATIONS[2:]), st.data())
def test_small_units_with_other_activations(trial, data):
    trial.verify("direct", (data.draw(st.sampled_from(list(trial.inputs))),), thread_counts=[2])


@every_order
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_training_is_repeatable(name, algorithm, order):
    UnitTrial(FAMILY_LAYERS[name], FLOAT32, "train", "shortcut", images_in(order)).verify(algorithm)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("order", "other"), [(FIRST, LAST), (LAST, FIRST)])
def test_a_wide_shortcut_in_another_memory_order(order, other, mode):
    layer = MEDIUM_LAYERS["3x3"]
    placed = images_in(order) | {"z": Storage(other), "dy": Storage(other), "dz": Storage(other, margin=1)}
    shortcut = shortcut_for(layer, channels=33, kernel=3, stride=1)
    UnitTrial(layer, FLOAT32, mode, shortcut, placed, accumulate=True).verify("auto", thread_counts=[2])


@every_order
@pytest.mark.cpu_only
def test_results_larger_than_the_cache(order):
    placed = images_in(order) | {"dz": Storage(order, offset=1)}
    UnitTrial(STREAMING_LAYERS["few inputs"], FLOAT32, "train", "added", placed).verify("direct", thread_counts=[2])


@pytest.mark.parametrize("act", ["relu", None])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("mode", ["train", "frozen"])
def test_gradients_match_finite_differences(mode, residual, act):
    layer = Layer((2, 2, 4, 3), (3, 2, 2, 2), stride=(2, 1), padding=1)
    trial = UnitTrial(layer, FLOAT64, mode, residual, {}, act=act)
    y, saved = trial.forward()
    step = 1e-6

    def loss(name, index, change):
        moved = trial.inputs[name].copy()
        moved[index] += change
        moved_y, _ = trial.forward(**{name: moved})
        assert_equal(moved_y > 0, y > 0, "the side of ReLU's kink")
        return np.vdot(moved_y, trial.dy)

    for name in trial.inputs:
        gradient = convgrad.resnet_unit_grad(saved, trial.dy, wrt=name)
        slopes = [(loss(name, i, step) - loss(name, i, -step)) / (2 * step) for i in np.ndindex(gradient.shape)]
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-7, equal_nan=False, err_msg=name)
