"""The products of 16-bit integers behind algorithm="fast", forced onto any layer and any values.

Each test runs on every instruction set of this processor that has them, and on their software stand-in.
"""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import convgrad
from convgrad._cpu.conv import chooser
from support.accuracy import BOUNDS, Expected, assert_equal, same_bits
from support.arrays import FIRST, FLOAT32, HALF_TYPES, LAST, LAYOUTS, normals
from support.conv_trial import ConvTrial, expected_dw, images_in
from support.float_modes import float_mode, needs_float_modes
from support.layers import BORDERS, DENSE_LAYERS, POINTWISE_LAYERS, Layer
from support.locality import FILTERS, IMAGES, LocalBound
from support.machine import INTEGER_VARIANTS, forcing
from support.reference import per_channel
from support.strategies import layers, seeds, storages
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in

pytestmark = pytest.mark.usefixtures("integer_kernels")
every_order = pytest.mark.parametrize("order", LAYOUTS)
in_one_instruction_set = settings(
    suppress_health_check=[*settings.default.suppress_health_check, HealthCheck.function_scoped_fixture]
)

CHANNEL_LANES, IN_PLACE, PIXEL_LANES = INTEGER_VARIANTS
PASSES = ("y", "dx", "dw")
LAYERS = (
    DENSE_LAYERS
    | POINTWISE_LAYERS
    | {
        "two runs, in whole vectors": Layer((2, 320, 16, 16), (288, 320, 1, 1)),
        "several packs of channels": Layer((1, 600, 1100), (24, 600, 1)),
        "several turns of rows": Layer((1, 64, 60, 60), (16, 64, 3, 3)),
        "a filter packed as it is used": Layer((1, 700, 7, 7), (420, 700, 1, 1)),
    }
)
# Each sum of the first is one whole run, where the integers come closest to overflowing.
FULL_RUNS = Layer((1, 256, 16, 16), (256, 256, 1, 1))
STRIDED = Layer((2, 67, 19, 21), (45, 67, 3, 3), stride=2, padding=1)
layers_with_hard_values = pytest.mark.parametrize(
    ("variant", "layer"),
    [(CHANNEL_LANES, FULL_RUNS), (PIXEL_LANES, FULL_RUNS), (CHANNEL_LANES, STRIDED), (PIXEL_LANES, STRIDED)],
    ids=["1x1", "1x1 in pixel lanes", "strided", "strided in pixel lanes"],
)


def run_forced(trial, variant, names=PASSES, thread_counts=(1, 3)):
    """Returns the results, whose bits must not follow the threads, and the variant that made each."""
    results, ran = {}, {}
    for name in names:
        found = []
        for count in thread_counts:
            with forcing(variant), convgrad.threads(count):
                chooser.last_run()
                result = trial.run("fast", [name])[name]
                found.append(np.where(result == result, result, result.dtype.type(np.nan)))  # whose sign is open
                ran[name] = next(iter(chooser.last_run().values()), None)
        assert all(same_bits(found[0], other) for other in found), f"{name} follows the threads"
        results[name] = found[0]
    return results, ran


def trial_of(layer, order, x, w, dy):
    """With these operands, and a bias of zeros."""
    given = iter([x, w, dy])

    def values(_rng, shape, dtype):
        return np.asarray(next(given, np.zeros(shape)), dtype)

    return ConvTrial(layer, FLOAT32, values, images_in(order))


def assert_entries_hold(trial, results):
    options = trial.layer.options
    LocalBound(trial.x, trial.w, options, algorithm="fast").assert_holds(results["y"], "y")
    LocalBound(trial.dy, trial.w, options, trial.layer.x, algorithm="fast").assert_holds(results["dx"], "dx")


def verify(trial, variant, names=PASSES, thread_counts=(1, 3)):
    results, ran = run_forced(trial, variant, names, thread_counts)
    for name, result in results.items():
        trial.expected[name].assert_within(BOUNDS["fast"][trial.dtype], result, name)
    return ran


@every_order
@pytest.mark.parametrize(("turn", "name"), list(enumerate(LAYERS)), ids=LAYERS)
def test_every_variant_is_accurate_and_repeatable(turn, name, order):
    trial = ConvTrial(LAYERS[name], FLOAT32, normals, images_in(order), accumulate=turn % 2 == 1)
    assert set(verify(trial, CHANNEL_LANES).values()) == {CHANNEL_LANES}
    assert verify(trial, PIXEL_LANES, ("y", "transposed"))["y"] == PIXEL_LANES


@every_order
def test_windows_that_are_read_in_place(order):
    assert verify(ConvTrial(STRIDED, FLOAT32, normals, images_in(order)), IN_PLACE, ["y"]) == {"y": IN_PLACE}


@pytest.mark.parametrize("variant", [CHANNEL_LANES, PIXEL_LANES])
def test_the_bits_do_not_follow_the_blocks_of_a_large_team(variant):
    """Small blocks are no longer whole rows of the result, which decides whether they are summed in place."""
    layer = Layer((3, 300, 208), (48, 300, 1))
    verify(ConvTrial(layer, FLOAT32, normals, {}, accumulate=True), variant, thread_counts=(1, 2, 5, 16))


@pytest.mark.parametrize("ins", [64, 272], ids=["one run", "two runs"])
def test_a_result_that_is_streamed_past_the_cache(ins, rng):
    x, w = normals(rng, (1, 128, 128, ins)), normals(rng, (144, ins, 1, 1))
    x[0, 5, 7, 3] = np.inf
    with forcing(CHANNEL_LANES):
        y = convgrad.conv(x, w, layout=LAST, algorithm="fast")
    assert chooser.last_run()["image"] == CHANNEL_LANES
    plain = convgrad.conv(x, w, layout=LAST, algorithm="direct")
    is_finite = np.isfinite(plain)
    assert_equal(y[~is_finite], plain[~is_finite])
    Expected(plain).where(is_finite).assert_within(BOUNDS["fast"][FLOAT32], y[is_finite])


@every_order
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_16_bit_operands_keep_their_bounds(dtype, order):
    for mean in (0, 10):
        trial = ConvTrial(STRIDED, dtype, normals, images_in(order), x_mean=mean)
        assert set(verify(trial, CHANNEL_LANES).values()) == {CHANNEL_LANES}


@every_order
@pytest.mark.parametrize("mode", ["train", "frozen", "infer"])
def test_the_fused_unit(mode, order):
    trial = UnitTrial(STRIDED, FLOAT32, mode, "added", unit_images_in(order))
    with forcing(CHANNEL_LANES):
        chooser.last_run()
        with convgrad.threads(1):
            results = trial.run("fast")
        assert set(chooser.last_run().values()) == {CHANNEL_LANES}
        with convgrad.threads(3):
            assert all(map(same_bits, trial.run("fast").values(), results.values()))
    trial.check("fast", results)


@in_one_instruction_set
@given(layers(), st.sampled_from(INTEGER_VARIANTS), st.none() | st.sampled_from(BORDERS), seeds, st.data())
def test_small_layers_with_any_strides(layer, variant, border, seed, data):
    placed = {name: data.draw(storages(len(layer.x))) for name in ("x", "w", "dy", *PASSES)}
    trial = ConvTrial(replace(layer, padding_mode=border), FLOAT32, normals, placed, seed=seed)
    assume(all(expected.is_typical(FLOAT32) for expected in trial.expected.values()))
    verify(trial, variant, thread_counts=[2])


def one_weight_and_many_small(rng, shape):
    """The worst for the bound on an entry: each small weight rounds to 0, and all by the same half step."""
    w = np.full(shape, 0.499 / 32765)
    w[np.arange(shape[0]), rng.integers(shape[1], size=shape[0]), 0, 0] = 1
    return w


@in_one_instruction_set
@given(
    st.sampled_from([replace(FULL_RUNS, x=(1, 256, 5, 9)), STRIDED]),
    st.sampled_from([CHANNEL_LANES, PIXEL_LANES]),
    st.sampled_from(list(IMAGES.values())),
    st.sampled_from([FILTERS["normal"], FILTERS["constant"], one_weight_and_many_small]),
    st.sampled_from(LAYOUTS),
    seeds,
)
def test_every_entry_keeps_its_bound_on_uneven_images(layer, variant, image, weights, order, seed):
    rng = np.random.default_rng(seed)
    power = rng.uniform(1, 25)
    trial = trial_of(layer, order, image(rng, layer.x, power), weights(rng, layer.w), image(rng, layer.y, power))
    results, ran = run_forced(trial, variant, ("y", "dx"), [2])
    assert set(ran.values()) == {variant}
    assert_entries_hold(trial, results)


# Symmetric matrices, which serve as x, w and dy of FULL_RUNS. With two values in a line, both its norm and its peak are
# at their limits.
DIAGONALS = np.add.outer(np.arange(256), np.arange(256)) % 256
LARGEST_SUMS = {"equal": np.ones((256, 256)), "alternating": (-1.0) ** DIAGONALS}
LARGEST_SUMS |= {f"{count} in a line": 1.0 * (count > DIAGONALS) for count in (1, 2, 3)}


@every_order
@pytest.mark.parametrize(
    "mode", [None, *(pytest.param(mode, marks=needs_float_modes) for mode in ("round upward", "round downward"))]
)
@pytest.mark.parametrize("values", LARGEST_SUMS)
def test_parallel_lines_do_not_overflow(values, mode, order):
    """A sum is largest where one line is a multiple of the other. One that wrapped round would change its sign."""
    x = LARGEST_SUMS[values].reshape(FULL_RUNS.x)
    for first, second in (0.7, 1.3), (-0.7, 1.3), (-1 + 2**-24, -(2**-30)):
        trial = trial_of(FULL_RUNS, order, first * x, second * x.reshape(FULL_RUNS.w), second * x)
        with float_mode(mode) if mode else nullcontext():
            results, ran = run_forced(trial, CHANNEL_LANES, thread_counts=[2])
        assert set(ran.values()) == {CHANNEL_LANES}
        for name in PASSES:
            exact = trial.expected[name].values
            assert np.abs(results[name] - exact).max() <= 1e-3 * np.abs(exact).max(), name


@every_order
@layers_with_hard_values
@pytest.mark.parametrize("operand", ["x", "w", "dy"])
@pytest.mark.parametrize("huge", [1e4, 2.0**56, 1e18, 1e35])
def test_one_huge_element(huge, operand, variant, layer, order, rng):
    operands = {"x": normals(rng, layer.x), "w": normals(rng, layer.w), "dy": normals(rng, layer.y)}
    operands[operand][0, 3, 0, 0] = huge
    trial = trial_of(layer, order, **operands)
    results, _ = run_forced(trial, variant)
    assert_entries_hold(trial, results)
    trial.expected["dw"].assert_within(BOUNDS["fast"][FLOAT32], results["dw"], "dw")


@layers_with_hard_values
@pytest.mark.parametrize("mode", [None, pytest.param("flush to zero", marks=needs_float_modes)])
@pytest.mark.parametrize("powers", [(-47, -47), (-52, 30), (-100, 40), (-112, 50), (60, -60), (50, 50), (-30, -70)])
def test_any_magnitudes_keep_the_bound(powers, mode, variant, layer, rng):
    x, w, dy = (normals(rng, shape) for shape in (layer.x, layer.w, layer.y))
    x, dy = (image + np.sign(image) / 64 for image in (x, dy))  # so that none is subnormal
    trial = trial_of(layer, LAST, x * 2.0 ** powers[0], w * 2.0 ** powers[1], dy * 2.0 ** powers[0])
    with float_mode(mode) if mode else nullcontext():
        results, _ = run_forced(trial, variant, ("y", "dx"), [2])
    for name, result in results.items():
        trial.expected[name].assert_within(BOUNDS["fast"][FLOAT32], result, name)


@layers_with_hard_values
def test_subnormal_numbers_are_not_lost(variant, layer, rng):
    x, dy = (normals(rng, shape) * 2.0**-130 for shape in (layer.x, layer.y))
    trial = trial_of(layer, FIRST, x, normals(rng, layer.w) * 2.0**40, dy)
    assert_entries_hold(trial, run_forced(trial, variant, ("y", "dx"), [2])[0])


@every_order
@layers_with_hard_values
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("operand", ["x", "w", "dy"])
def test_nan_and_inf_are_those_of_the_plain_sum_and_change_nothing_else(operand, accumulate, variant, layer, order):
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order), accumulate=accumulate)
    clean, _ = run_forced(trial, variant, thread_counts=[2])
    spoilt = getattr(trial, operand).copy(order="K")
    spoilt[0, 1, 0, 0], spoilt[-1, -1, -1, -1], spoilt[-1, 5, 0, -1] = np.inf, np.nan, -np.inf
    setattr(trial, operand, spoilt)
    results, _ = run_forced(trial, variant)
    with forcing(variant.removeprefix("int16 ")):
        plain = trial.run("direct", PASSES)
    assert sum(not np.isfinite(plain[name]).all() for name in PASSES) == 2
    for name in PASSES:
        is_finite = np.isfinite(plain[name])
        assert_equal(results[name][~is_finite], plain[name][~is_finite], name)
        if name == "dw":
            trial.expected[name].where(is_finite).assert_within(BOUNDS["fast"][FLOAT32], results[name][is_finite], name)
        else:
            assert same_bits(results[name][is_finite], clean[name][is_finite]), name


@every_order
@layers_with_hard_values
def test_a_window_of_zeros_gives_exactly_the_bias(variant, layer, order):
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    trial.x = trial.x.copy(order="K")
    trial.x[:, :, :8] = 0
    y = run_forced(trial, variant, ["y"])[0]["y"]
    assert (y[:, :, :4] == per_channel(trial.bias, 4)).all()


@every_order
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("fill", [-9999, 1e12, 1e20])
def test_dw_is_summed_again_where_fill_values_meet_a_masked_loss(fill, accumulate, order):
    trial = ConvTrial(FULL_RUNS, FLOAT32, normals, images_in(order), accumulate=accumulate)
    trial.x, trial.dy = trial.x.copy(order="K"), trial.dy.copy(order="K")
    trial.x[..., 3, 4], trial.dy[..., 3, 4] = fill, 0
    results, ran = run_forced(trial, CHANNEL_LANES, ["dw"])
    assert ran["dw"] not in INTEGER_VARIANTS
    expected = expected_dw(trial.x, FULL_RUNS.w, trial.dy, FULL_RUNS.options).plus(trial.initial.get("dw"))
    expected.assert_within(BOUNDS["direct"][FLOAT32], results["dw"], "dw")


@every_order
@pytest.mark.parametrize("operand", ["x", "dy"])
def test_dw_keeps_its_integers_beside_a_tiny_channel_but_not_if_all_are_tiny(operand, order, rng):
    for channels, keeps_integers in (slice(3, 4), True), (slice(None), False):
        operands = {name: normals(rng, FULL_RUNS.x) * 2.0**30 for name in ("x", "dy")}
        operands[operand][:, channels] *= np.float64(2.0**-152)
        trial = trial_of(FULL_RUNS, order, w=np.ones(FULL_RUNS.w), **operands)
        assert (verify(trial, CHANNEL_LANES, ["dw"]) == {"dw": CHANNEL_LANES}) == keeps_integers
