"""Skipping zeros never shows in a result: forced onto either factor of the GEMMs, it gives the dense sum's bits."""

from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest

import convgrad
from convgrad._cpu.conv import chooser, skipping
from convgrad.ops.explain import _plans
from support.accuracy import same_bits
from support.arrays import FIRST, FLOAT16, FLOAT32, FLOAT64, LAST, Storage, normals
from support.conv_trial import ConvTrial, images_in
from support.float_modes import float_mode, needs_float_modes
from support.layers import Layer
from support.machine import forcing
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in

every_order = pytest.mark.parametrize("order", [FIRST, LAST])
PASSES = ("y", "dx", "dw")
VARIANTS = ("channel lanes", "in-place channel lanes", "pixel lanes", "im2col tap lanes")

# Each is large enough to skip zeros in all three passes, also with 16 lanes.
LAYERS = {
    "1x1 in whole vectors": Layer((2, 128, 16, 16), (192, 128, 1, 1)),
    "1x1 with ragged ends": Layer((1, 139, 17, 19), (211, 139, 1, 1)),
    "1x1 over several runs": Layer((3, 701, 7, 7), (77, 701, 1, 1)),
    "1x1 on many pixels": Layer((1, 72, 1500), (65, 72, 1)),
    "1x1 at stride 2": Layer((2, 96, 23, 28), (112, 96, 1, 1), stride=2),
    "3x3 at stride 2": Layer((2, 83, 27, 28), (96, 83, 3, 3), stride=2, padding=1),
    "stride 3, dilated": Layer((1, 70, 901), (81, 70, 5), stride=3, padding=4, dilation=2),
    "volume": Layer((1, 67, 8, 11, 13), (69, 67, 2, 3, 2), stride=(2, 1, 2), padding=(0, 1, 1)),
    "two groups": Layer((1, 160, 21, 22), (144, 80, 2, 2), stride=(1, 2)),
    "mostly padding": Layer((24, 64, 5, 5), (80, 64, 3, 3), padding=2, dilation=2),
    "reflected": Layer((1, 65, 25, 24), (75, 65, 3, 3), stride=2, padding=1, padding_mode="reflect"),
}
POINTWISE, STRIDED = LAYERS["1x1 with ragged ends"], LAYERS["3x3 at stride 2"]


def rectified(rng, shape, dtype):
    """Half are zeros, and of both signs."""
    values = normals(rng, shape, dtype)
    return values * (values > 0) * rng.choice([-1, 1], shape).astype(dtype)


@contextmanager
def skipping_in(factor):
    skipping.force(factor)
    try:
        yield
    finally:
        skipping.force(None)


def results_and_skipped(run, factor=None):
    """On one thread, which then sees all that was skipped."""
    skipping.last_skipped()
    with skipping_in(factor), convgrad.threads(1):
        return run(), skipping.last_skipped()


def assert_never_shows(run, same=same_bits):
    """Returns the dense results."""
    dense, skipped = results_and_skipped(run, "neither")
    assert not skipped
    for factor in ("a", "b"):
        results, skipped = results_and_skipped(run, factor)
        assert skipped == {factor}
        assert [name for name in dense if not same(dense[name], results[name])] == [], f"skipping in {factor}"
    return dense


def run_of(trial, *names):
    return lambda: trial.run("direct", names)


@every_order
@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_has_the_dense_bits(name, order, instruction_set):
    trial = ConvTrial(LAYERS[name], FLOAT32, rectified, images_in(order))
    with forcing("channel lanes"):
        for result in PASSES:
            assert_never_shows(run_of(trial, result))


def test_every_width_of_a_panel_has_the_dense_bits(rng, instruction_set):
    """Each width has a microkernel of its own. A panel has at most 16 vectors, of 4 to 16 lanes."""
    x = Storage(LAST).place(rectified(rng, (1, 128, 400), FLOAT32))

    def run(w):
        return {"y": convgrad.conv(x, w)}

    with forcing("channel lanes"):
        for outs in range(16, 16 * 16 + 1, 4):
            assert_never_shows(partial(run, normals(rng, (outs, 128, 1))))


@every_order
@pytest.mark.parametrize("name", LAYERS)
def test_by_default_the_results_are_right_on_any_threads(name, order):
    ConvTrial(LAYERS[name], FLOAT32, rectified, images_in(order)).verify("direct", PASSES)


@every_order
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("layer", [POINTWISE, STRIDED], ids=["1x1", "strided"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_has_its_dense_bits(variant, layer, accumulate, order, instruction_set):
    trial = ConvTrial(layer, FLOAT32, rectified, images_in(order), accumulate=accumulate)
    with forcing(variant):
        for result in PASSES:
            if (variant, result) != ("im2col tap lanes", "y"):  # which sums in its lanes
                assert_never_shows(run_of(trial, result))


@every_order
@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT16], ids=str)
@pytest.mark.parametrize("layer", [POINTWISE, STRIDED], ids=["1x1", "strided"])
def test_other_types_have_the_dense_bits(layer, dtype, order, instruction_set):
    assert_never_shows(run_of(ConvTrial(layer, dtype, rectified, images_in(order)), *PASSES))


@every_order
def test_a_source_that_is_read_backward_and_with_gaps(order, instruction_set):
    trial = ConvTrial(STRIDED, FLOAT32, rectified, images_in(order))
    trial.x = Storage(order).place(trial.x.repeat(3, axis=-1))[:, ::-1, ::-1, ::-3]
    with forcing("in-place channel lanes"):
        assert_never_shows(run_of(trial, "y"))


@every_order
def test_a_streamed_result_has_the_dense_bits(order, rng):
    x = Storage(order).place(rectified(rng, (1, 64, 128, 128), FLOAT32))
    w = normals(rng, (144, 64, 1, 1))
    assert_never_shows(lambda: {"y": convgrad.conv(x, w)})


@every_order
@pytest.mark.parametrize("mode", ["train", "frozen"])
def test_the_fused_unit_has_the_dense_bits(mode, order, instruction_set):
    trial = UnitTrial(LAYERS["1x1 at stride 2"], FLOAT32, mode, "added", unit_images_in(order))
    trial.inputs["x"] = np.maximum(trial.inputs["x"], 0)
    assert_never_shows(lambda: trial.run("direct"))


@every_order
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("operand", ["x", "w", "dy"])
@pytest.mark.parametrize("layer", [POINTWISE, STRIDED], ids=["1x1", "strided"])
def test_zero_times_a_value_that_is_not_finite_is_nan(layer, operand, value, order, instruction_set, rng):
    trial = ConvTrial(layer, FLOAT32, rectified, images_in(order))
    spoilt = getattr(trial, operand).copy(order="K")
    spoilt.flat[[0, spoilt.size - 1, *rng.integers(spoilt.size, size=3)]] = value
    setattr(trial, operand, spoilt)
    dense = assert_never_shows(run_of(trial, *PASSES), lambda *pair: np.array_equal(*pair, equal_nan=True))
    assert sum(np.isnan(result).any() for result in dense.values()) == 2


@every_order
@pytest.mark.parametrize(
    "mode", [None, *(pytest.param(mode, marks=needs_float_modes) for mode in ("round downward", "flush to zero"))]
)
def test_sums_that_are_zero_have_the_dense_sign(mode, order, instruction_set, rng):
    """The products underflow, so each sum is a zero whose sign the products with 0 could change."""
    trial = ConvTrial(POINTWISE, FLOAT32, rectified, images_in(order))
    trial.x, trial.w, trial.dy = (array * np.float32(2**-100) for array in (trial.x, trial.w, trial.dy))
    trial.x[:, :, :4] = trial.dy[:, :, :4] = 0
    trial.bias = None
    with float_mode(mode) if mode else nullcontext():
        dense = assert_never_shows(run_of(trial, *PASSES))
    assert not dense["y"][:, :, :4].any()


def mostly_zeros(array, rng, share=0.9):
    array = array.copy(order="K")
    array[rng.random(array.shape) < share] = 0
    return array


@every_order
@pytest.mark.parametrize("layer", [POINTWISE, STRIDED], ids=["1x1", "strided"])
@pytest.mark.parametrize(("operand", "reading"), [("x", {"y", "dw"}), ("dy", {"dx", "dw"}), (None, set())])
def test_by_default_the_passes_that_read_zeros_skip_them(operand, reading, layer, order, instruction_set, rng):
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    if operand:
        setattr(trial, operand, mostly_zeros(getattr(trial, operand), rng))
    with forcing("channel lanes"):
        assert {name for name in PASSES if results_and_skipped(run_of(trial, name))[1]} == reading


def test_one_sparse_image_among_dense_ones_is_skipped(rng):
    x, w = normals(rng, (5, 32, 32, 128)), normals(rng, (128, 128, 1, 1))
    x[3] = mostly_zeros(x[3], rng)
    y, skipped = results_and_skipped(lambda: convgrad.conv(x, w, layout=LAST))
    assert skipped == {"a"}
    assert same_bits(y, results_and_skipped(lambda: convgrad.conv(x, w, layout=LAST), "neither")[0])


def empty_but_for_a_corner(array, rng, side):
    corner = np.zeros(array.shape[2:], FLOAT32)
    corner[:side, :side] = 1
    return array * corner


@every_order
@pytest.mark.parametrize(
    ("thin_out", "is_transformed"),
    [
        pytest.param(partial(mostly_zeros, share=0.7), True, id="70% of zeros"),
        pytest.param(partial(mostly_zeros, share=0.96), False, id="96% of zeros"),
        pytest.param(partial(empty_but_for_a_corner, side=6), True, id="empty tiles"),
        pytest.param(partial(empty_but_for_a_corner, side=1), False, id="one pixel"),
    ],
)
def test_winograd_gives_way_to_skipping_only_where_that_is_faster(thin_out, is_transformed, order, rng):
    layer = Layer((2, 128, 24, 24), (128, 128, 3, 3), padding=1)
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    trial.x, trial.dy = thin_out(trial.x, rng), thin_out(trial.dy, rng)
    for name in PASSES:
        chooser.last_run()
        results, skipped = results_and_skipped(partial(trial.run, "auto", [name]))
        (variant,) = chooser.last_run().values()
        assert (variant.startswith("winograd"), not skipped) == (is_transformed, is_transformed), name
        np.testing.assert_allclose(results[name], trial.run("direct", [name])[name], atol=5e-3)


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_explain_says_which_layers_may_skip_zeros(algorithm, instruction_set):
    assert convgrad.explain((8, 128, 28, 28), (256, 128, 1, 1), algorithm=algorithm).count("may skip zeros") == 3
    assert "skip" not in convgrad.explain((8, 128, 28, 28), (128, 1, 3, 3), groups=128, algorithm=algorithm)
    assert not any(plan["may_skip_zeros"] for plan in _plans((8, 8, 28, 28), (8, 8, 1, 1), algorithm=algorithm))
