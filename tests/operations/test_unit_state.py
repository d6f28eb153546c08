"""The fused unit's statistics, saved state and conventions."""

import gc
import weakref

import numpy as np
import pytest

import convgrad
from support import reference
from support.accuracy import ALGORITHMS, BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal, same_bits
from support.arrays import (
    FLOAT32,
    FLOAT64,
    FLOAT_TYPES,
    HALF_TYPES,
    LAYOUTS,
    Storage,
    accumulation_type,
    integers,
    normals,
)
from support.layers import FAMILY_LAYERS, Layer
from support.machine import check_everywhere
from support.unit_trial import MODES, RESIDUALS, UnitTrial, images_in

LAYER = Layer((2, 3, 6, 7), (4, 3, 3, 3), padding=1)
ONE = np.ones((1, 1, 1, 1), np.float32)
GRADIENT_ORDER = ("x", "w", "scale", "bias", "z", "w_z", "scale_z", "bias_z")


@pytest.mark.parametrize(("arguments", "dtype"), [((), FLOAT32), ((np.float64,), FLOAT64)])
def test_identity_batch_norm(arguments, dtype):
    bn = convgrad.BatchNorm.identity(3, *arguments)
    for array, value in [(bn.scale, 1), (bn.bias, 0), (bn.mean, 0), (bn.var, 1)]:
        assert array.dtype == dtype
        assert_equal(array, [value] * 3)


def test_running_variance_is_unbiased(instruction_set):
    bn = convgrad.BatchNorm.identity(1)
    _, saved = convgrad.resnet_unit(np.arange(12, dtype=np.float32).reshape(2, 1, 2, 3), ONE, bn)
    assert bn.mean == pytest.approx([0.55])
    assert bn.var == pytest.approx([2.2])
    assert saved.invstd == pytest.approx([(143 / 12 + 1e-5) ** -0.5])


@pytest.mark.parametrize("count", [2, 34, 100_000])
def test_variance_of_9999_and_10001(instruction_set, count):
    signs = np.resize(np.float32([-1, 1]), (1, 1, 1, count))
    y, _ = convgrad.resnet_unit(10_000 + signs, ONE, convgrad.BatchNorm.identity(1), act=None)
    np.testing.assert_allclose(y, 0.999995 * signs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_variance_stays_right_under_a_large_mean(rng, name, dtype, order):
    layer = FAMILY_LAYERS[name]
    x = Storage(order).place(normals(rng, layer.x, dtype) + 10_000)
    # One tap per filter and no padding, so that the output's mean is 10^4 times its spread too.
    w = np.zeros(layer.w, dtype)
    w.reshape(len(w), -1)[:, 0] = 1

    def run():
        bn = convgrad.BatchNorm.identity(len(w), dtype)
        _, saved = convgrad.resnet_unit(x, w, bn, act=None, **layer.options | {"padding": 0})
        return {"conv": saved.conv, "invstd": saved.invstd}

    def check(results):
        channels = reference.float64(results["conv"]).swapaxes(0, 1).reshape(len(w), -1)
        expected = Expected((channels.var(axis=1) + 1e-5) ** -0.5)
        expected.assert_within(FUSED_UNIT_FACTOR * BOUNDS["direct"][dtype], results["invstd"], "invstd")

    check_everywhere(run, check, thread_counts=[2])


def test_one_nan_spoils_its_whole_channel_and_no_other(instruction_set):
    x = np.arange(34, dtype=np.float32).reshape(1, 2, 1, 17)
    x[0, 0, 0, 5] = np.nan
    y, _ = convgrad.resnet_unit(x[:, :1], ONE, convgrad.BatchNorm.identity(1))
    assert np.isnan(y).all()
    y, _ = convgrad.resnet_unit(x, np.concatenate([ONE, ONE]), convgrad.BatchNorm.identity(2), groups=2)
    assert np.isnan(y[0, 0]).all()
    assert np.isfinite(y[0, 1]).all()


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("mode", ["frozen", "infer"])
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_relu_passes_nan_on(rng, name, mode, order):
    layer = FAMILY_LAYERS[name]
    x, z, w = normals(rng, layer.x), normals(rng, layer.y), normals(rng, layer.w)
    x.flat[x.size // 3] = z.flat[-1] = np.nan
    reached = (reference.conv(np.isnan(x), np.ones(layer.w), **layer.options) > 0) | np.isnan(z)
    x, z, bn = Storage(order).place(x), Storage(order).place(z), convgrad.BatchNorm.identity(len(w))

    def run():
        options = layer.options | {"z": z, "mode": mode}
        return {name: convgrad.resnet_unit(x, w, bn, algorithm=name, **options)[0] for name in ALGORITHMS}

    def check(results):
        for algorithm, y in results.items():
            assert_equal(np.isnan(y), reached, algorithm)

    check_everywhere(run, check, thread_counts=[2])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_an_output_of_exactly_zero_passes_no_gradient(instruction_set, rng, dtype):
    x = integers(rng, (2, 1, 5, 19), dtype)
    y, saved = convgrad.resnet_unit(x, ONE.astype(dtype), convgrad.BatchNorm.identity(1), z=x, mode="frozen")
    assert_equal(saved.unpack_mask(), x > 0)
    assert_equal(convgrad.resnet_unit_grad(saved, np.ones_like(y), wrt="z"), x > 0)


def test_mask_follows_an_output_that_rounds_to_zero(instruction_set):
    bn = convgrad.BatchNorm(*np.float32([[1e-6], [0], [0], [1]]))
    x = np.resize(np.float16([1e-3, 1000]), (1, 1, 1, 37))
    y, saved = convgrad.resnet_unit(x, ONE.astype(np.float16), bn, mode="frozen")
    assert_equal(y > 0, x > 1)
    assert_equal(saved.unpack_mask(), y > 0)


@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_types_and_default_order_of_the_results(dtype, residual):
    trial = UnitTrial(LAYER, dtype, "train", residual, {})
    y, saved = trial.forward()
    assert y.dtype == saved.conv.dtype == dtype
    assert saved.mean.dtype == saved.invstd.dtype == accumulation_type(dtype)
    assert [part is not None for part in (saved.conv_z, saved.mean_z, saved.invstd_z)] == [residual == "shortcut"] * 3
    names = [name for name in GRADIENT_ORDER if name in trial.inputs]
    expected = trial.expected_gradients(y > 0)
    for name, gradient in zip(names, convgrad.resnet_unit_grad(saved, trial.dy), strict=True):
        assert gradient.dtype == trial.inputs[name].dtype
        expected["d" + name].assert_within(FUSED_UNIT_FACTOR * BOUNDS["direct"][dtype], gradient, name)


@pytest.mark.parametrize("mode", ["train", "frozen"])
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", GRADIENT_ORDER)
def test_each_gradient_alone(name, order, mode):
    trial = UnitTrial(FAMILY_LAYERS["3x3"], FLOAT32, mode, "shortcut", images_in(order))
    trial.verify("auto", (name,), thread_counts=[2])


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_16_bit_filter_gradients_go_unrounded_into_float32(dtype):
    trial = UnitTrial(LAYER, dtype, "train", "shortcut", {})
    y, saved = trial.forward()
    out = tuple(np.full(trial.inputs[name].shape, np.nan, np.float32) for name in ("w", "w_z"))
    convgrad.resnet_unit_grad(saved, trial.dy, wrt=("w", "w_z"), out=out)
    for name, gradient in zip(("dw", "dw_z"), out, strict=True):
        trial.expected_gradients(y > 0)[name].assert_within(FUSED_UNIT_FACTOR * BOUNDS["direct"][dtype], gradient)
        assert np.any(gradient != gradient.astype(dtype))


@pytest.mark.parametrize(("dtype", "norm_type"), [(FLOAT32, FLOAT64), (FLOAT64, FLOAT32)], ids=str)
def test_batch_norm_arrays_may_be_of_the_other_width(dtype, norm_type):
    bn = convgrad.BatchNorm.identity(1, norm_type)
    x = np.arange(12, dtype=dtype).reshape(2, 1, 2, 3)
    y, saved = convgrad.resnet_unit(x, ONE.astype(dtype), bn)
    assert y.dtype == saved.mean.dtype == convgrad.resnet_unit_grad(saved, x, wrt="scale").dtype == dtype
    assert bn.var == pytest.approx([2.2])


@pytest.mark.parametrize("mode", ["frozen", "infer"])
@pytest.mark.cpu_only
def test_running_statistics_are_plain_inputs_outside_training(mode):
    ones = np.broadcast_to(np.float16(1), 1)
    y, _ = convgrad.resnet_unit(5 * ONE, ONE, convgrad.BatchNorm(ones, [2], ones, ones), mode=mode, eps=3)
    assert y.item() == pytest.approx(4)


@pytest.mark.parametrize("order", LAYOUTS)
def test_results_have_the_memory_order_of_x(order):
    other = LAYOUTS[1 - LAYOUTS.index(order)]
    trial = UnitTrial(LAYER, FLOAT32, "train", "added", {"x": Storage(order), "z": Storage(other)})
    y, saved = trial.forward()
    assert y.strides == Storage(order).place(y).strides
    assert convgrad.resnet_unit_grad(saved, y, wrt="x").strides == trial.inputs["x"].strides


def test_out_is_returned():
    trial = UnitTrial(LAYER, FLOAT32, "train", "plain", {})
    y, dw = np.empty(LAYER.y, np.float32), np.empty(LAYER.w, np.float32)
    result, saved = trial.forward(out=y)
    assert result is y
    assert convgrad.resnet_unit_grad(saved, trial.dy, wrt="w", out=dw) is dw
    assert convgrad.resnet_unit_grad(saved, trial.dy, wrt=("x", "w"), out=(None, dw))[1] is dw


def test_mask_takes_about_one_bit_per_output_and_is_absent_without_relu():
    layer = FAMILY_LAYERS["3x3"]
    y, saved = UnitTrial(layer, FLOAT32, "train", "plain", {}).forward()
    assert y.size / 8 <= saved.mask.nbytes < y.size / 4
    assert saved.unpack_mask().dtype == bool
    assert UnitTrial(layer, FLOAT32, "train", "plain", {}, act=None).forward()[1].mask is None


@pytest.mark.parametrize("mode", ["train", "frozen"])
def test_saved_statistics_are_new_arrays(mode):
    bn = convgrad.BatchNorm.identity(1)
    _, saved = convgrad.resnet_unit(np.float32([[[[1, 2, 4]]]]), ONE, bn, mode=mode)
    assert not any(np.shares_memory(a, b) for a in (saved.mean, saved.invstd) for b in (bn.mean, bn.var))


def test_saved_state_outlives_y_and_can_be_used_again():
    trial = UnitTrial(LAYER, FLOAT32, "train", "shortcut", {})
    y, saved = trial.forward()
    first = convgrad.resnet_unit_grad(saved, trial.dy)
    y_reference = weakref.ref(y)
    del y
    gc.collect()
    assert y_reference() is None
    trial.forward(x=-trial.inputs["x"])
    assert all(map(same_bits, first, convgrad.resnet_unit_grad(saved, trial.dy)))


@pytest.mark.parametrize("mode", MODES)
def test_empty_batch_leaves_the_running_statistics_alone(mode):
    bn, w = convgrad.BatchNorm.identity(4), np.ones(LAYER.w, np.float32)
    y, saved = convgrad.resnet_unit(np.ones((0, 3, 6, 7), np.float32), w, bn, mode=mode)
    assert y.shape == (0, 4, 4, 5)
    assert_equal(np.stack([bn.mean, bn.var]), [[0] * 4, [1] * 4])
    if mode != "infer":
        out = tuple(np.full(shape, np.nan, np.float32) for shape in (w.shape, 4, 4))
        convgrad.resnet_unit_grad(saved, y, wrt=("w", "scale", "bias"), out=out)
        assert not any(gradient.any() for gradient in out)
