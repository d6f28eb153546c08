"""What "auto" keeps under filters that people write by hand, and in dw under a masked loss."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import convgrad
from convgrad._cpu.conv import chooser
from convgrad.ops.explain import _plans
from support import reference
from support.accuracy import BOUNDS, Expected, assert_equal
from support.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOAT_TYPES, LAYOUTS, Storage, normals
from support.hand_made import DATA, FILTERS, Rules, radii
from support.layers import BORDERS, PARTED_LAYERS, SCHEME_LAYERS, Layer
from support.machine import STAND_IN, check_everywhere, forcing, using_instruction_set

WINOGRAD = {
    "3x3": Layer((2, 32, 23, 26), (32, 32, 3, 3), padding=1),
    "3x3 in groups": Layer((1, 64, 21, 22), (64, 32, 3, 3), padding=1),
    "3x3x3": Layer((1, 32, 6, 15, 14), (32, 32, 3, 3, 3), padding=1),
    "5x5": SCHEME_LAYERS["F(2x2, 5x5)"],
    "3x1": SCHEME_LAYERS["F(4, 3)"],
}
# Long enough for levels to pay, and small enough for the reference. The method is forced on them.
FOURIER = {
    "signal": Layer((1, 1, 9001), (1, 1, 401), padding=((400, 17),)),
    "image": Layer((1, 1, 90, 131), (1, 1, 21, 22), padding="same"),
    "two to two channels": Layer((2, 2, 40, 70), (2, 2, 11, 15), padding=3),
    "volume": Layer((1, 1, 14, 30, 37), (1, 1, 5, 7, 6), padding="same"),
}
LAYERS = WINOGRAD | FOURIER
SQUARE = Layer((2, 64, 24, 24), (64, 64, 3, 3), padding=1)


def method_for(name):
    return forcing("fourier") if name in FOURIER else nullcontext()


def draw_operands(layer, weights, data, dtype, order, seed):
    rng = np.random.default_rng(seed)
    power = rng.uniform(1, {FLOAT16: 2, FLOAT64: 100}.get(dtype, 12))
    x, dy = (Storage(order).place(DATA[data](rng, shape, power).astype(dtype)) for shape in (layer.x, layer.y))
    return x, FILTERS[weights](rng, layer.w).astype(dtype), dy


def verify_rules(name, layer, x, w, dy):
    rules = {"y": Rules(x, w, layer.options), "dx": Rules(dy, w, layer.options, layer.x)}

    def run(algorithm="auto"):
        options = layer.options | {"algorithm": algorithm}
        return {"y": convgrad.conv(x, w, **options), "dx": convgrad.conv_grad(x, w, dy, wrt="x", **options)}

    direct = run("direct")
    with method_for(name):
        check_everywhere(run, lambda found: [rules[k].assert_hold(found[k], direct[k], k) for k in rules], (1, 3))


@settings(max_examples=settings.default.max_examples // 2, derandomize=True)
@given(
    *(st.sampled_from(list(each)) for each in (LAYERS, FILTERS, DATA, FLOAT_TYPES, LAYOUTS)),
    st.none() | st.none() | st.sampled_from(BORDERS),
    st.integers(0),
)
def test_every_entry_keeps_the_rules(name, weights, data, dtype, order, border, seed):
    layer = replace(LAYERS[name], padding_mode=border)
    verify_rules(name, layer, *draw_operands(layer, weights, data, dtype, order, seed))


@pytest.mark.parametrize(("turn", "data"), list(enumerate(DATA)))
@pytest.mark.parametrize("weights", ["disc", "Gaussian", "scattered zeros"])
def test_the_fourier_method_keeps_the_rules(weights, turn, data):
    name = list(FOURIER)[(turn + len(weights)) % 4]
    dtype = FLOAT64 if turn % 3 == len(weights) % 3 else FLOAT32
    verify_rules(name, FOURIER[name], *draw_operands(FOURIER[name], weights, data, dtype, LAYOUTS[turn % 2], turn))


@pytest.mark.parametrize("name", WINOGRAD)
def test_trained_filters_keep_winograd_and_hand_made_ones_do_not(rng, name):
    layer = WINOGRAD[name]
    counts = DATA["counts"](rng, layer.x, 0).astype(FLOAT32)

    def variant(x, w):
        convgrad.conv(x, w.astype(FLOAT32), **layer.options)
        return chooser.last_run()["image"]

    dead_channel = normals(rng, layer.w)
    dead_channel[3] = 0
    assert variant(counts, dead_channel).startswith("winograd")
    assert variant(normals(rng, layer.x), FILTERS["signed whole numbers"](rng, layer.w)).startswith("winograd")
    for weights in "box", "Gaussian", "causal mask", "signed whole numbers", "a Gaussian among others":
        assert variant(counts, FILTERS[weights](rng, layer.w)).endswith("lanes"), weights


@pytest.mark.parametrize("weights", ["disc", "Gaussian", "causal mask"])
def test_a_long_hand_made_filter_keeps_the_fourier_method(rng, weights):
    x = DATA["counts"](rng, (1, 1, 400, 400), 0).astype(FLOAT32)
    convgrad.conv_grad(x, FILTERS[weights](rng, (1, 1, 45, 45)).astype(FLOAT32), x, padding="same")
    assert chooser.last_run() == {"image": "fourier", "dw": "fourier"}


def test_a_very_long_blur_is_right_in_proportion_down_its_tail(instruction_set, rng):
    x, w = np.zeros((1, 1, 60_000), FLOAT32), np.exp(-np.arange(8000) / 150).astype(FLOAT32)
    x[..., rng.choice(x.size, 9)] = 1.5
    y, exact = convgrad.conv(x, w[None, None])[0, 0], np.correlate(x[0, 0].astype(float), w.astype(float))
    assert chooser.last_run() == {"image": "fourier"}
    np.testing.assert_allclose(y, exact, rtol=1e-4, atol=0)


def test_a_hole_is_filled_by_the_ratio_of_two_blurs():
    known, w = np.ones((1, 1, 256, 256), FLOAT32), np.exp(-30 * radii((31, 31)) ** 2).astype(FLOAT32)[None, None]
    known[..., 100:128, 100:128] = 0
    blurs = convgrad.conv(np.concatenate([0.7 * known, known]), w, padding="same")
    np.testing.assert_allclose(blurs[0] / blurs[1], 0.7, rtol=2e-4)


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize(("weights", "data"), [("box", "counts"), ("Gaussian", "stars"), ("causal mask", "stars")])
def test_the_fused_unit_keeps_the_rules(instruction_set, weights, data, order):
    x, w, dy = draw_operands(SQUARE, weights, data, FLOAT32, order, 1)
    bn, plain = convgrad.BatchNorm.identity(64), {"padding": 1, "act": None, "eps": 0}
    forward, backward = Rules(x, w, SQUARE.options), Rules(dy, w, SQUARE.options, SQUARE.x)
    dx, dw = convgrad.resnet_unit_grad(convgrad.resnet_unit(x, w, bn, mode="frozen", **plain)[1], dy, wrt=("x", "w"))
    for y in convgrad.resnet_unit(x, w, bn, mode="infer", **plain)[0], convgrad.resnet_unit(x, w, bn, **plain)[1].conv:
        forward.assert_hold(y, y, "y")
    backward.assert_hold(dx, dx, "dx")
    if data == "counts":
        assert_equal(dw, reference.conv_dw(x, SQUARE.w, dy, padding=1))


# dw

DW_LAYERS = (
    LAYERS
    | PARTED_LAYERS
    | {
        "3x3 dilated": Layer((1, 32, 40, 41), (32, 32, 3, 3), padding=2, dilation=2),
        "3x3 in several chunks": Layer((3, 150, 12, 21), (170, 150, 3, 3), padding=1),
        "3x3 in many blocks": Layer((2, 32, 70, 91), (32, 32, 3, 3)),
    }
)


def verify_dw(name, x, dy, check):
    layer = DW_LAYERS[name]
    with method_for(name):
        check_everywhere(
            lambda: {"dw": convgrad.conv_grad(x, layer.w, dy, wrt="w", **layer.options)},
            lambda results: check(results["dw"]),
            (1, 7),
        )


def verify_dw_bound(name, x, dy):
    expected = Expected(reference.conv_dw(x, DW_LAYERS[name].w, dy, **DW_LAYERS[name].options))
    verify_dw(name, x, dy, lambda dw: expected.assert_within(BOUNDS["auto"][x.dtype], dw, "dw"))


def a_patch(shape):
    patch = np.zeros(shape, bool)
    patch[-1, :, *[slice(length // 3, length // 2 + 1) for length in shape[2:]]] = True
    return patch


def with_masked_fill(rng, layer, dtype, fill, operand, mask=0):
    """One operand holds a fill value, and the other is `mask` times as large wherever it meets that."""
    x, dy, ones = normals(rng, layer.x, FLOAT64), normals(rng, layer.y, FLOAT64), np.ones(layer.w)
    if operand == "x":
        x[a_patch(layer.x)] = fill
        dy[reference.conv(a_patch(layer.x), ones, **layer.options) > 0] *= mask
    else:
        dy[a_patch(layer.y)] = fill
        x[reference.conv_dx(layer.x, ones, a_patch(layer.y), **layer.options) > 0] *= mask
    return x.astype(dtype), dy.astype(dtype)


@pytest.mark.parametrize(
    ("operand", "fill", "mask"), [("x", -9999, 0), ("x", 3e38, 0), ("dy", 1e20, 0), ("x", 60, 0), ("x", 1e15, 1e-15)]
)
@pytest.mark.parametrize(("turn", "name"), list(enumerate(DW_LAYERS)))
def test_dw_takes_no_error_from_values_that_it_never_multiplies(rng, turn, name, operand, fill, mask):
    dtype = FLOAT64 if fill == -9999 and turn % 2 else FLOAT32
    operands = with_masked_fill(rng, DW_LAYERS[name], dtype, fill, operand, mask)
    verify_dw_bound(name, *map(Storage(LAYOUTS[(turn + len(operand)) % 2]).place, operands))


@pytest.mark.parametrize("name", ["3x3", "3x3 in many blocks", "3x3 in several chunks", "5x5 at stride 2"])
def test_blocks_of_bfloat16_are_summed_plainly_in_pairs(rng, name):
    layer = DW_LAYERS[name]
    x, dy = with_masked_fill(rng, layer, BFLOAT16, 1e20, "x")
    x[0, 0, 0, -1] = np.nan
    with np.errstate(invalid="ignore"):
        exact = reference.conv_dw(x, layer.w, dy, **layer.options)
    scheme = next(plan["algorithm"] for plan in _plans(layer.x, layer.w, **layer.options) if plan["pass"] == "dw")
    with using_instruction_set(STAND_IN), forcing(scheme):
        dw = convgrad.conv_grad(x, layer.w, dy, wrt="w", out=np.empty(layer.w, FLOAT32), **layer.options)
    assert chooser.last_run()["dw"].startswith("winograd")
    assert_equal(np.isnan(dw), np.isnan(exact))
    Expected(np.nan_to_num(exact)).assert_within(BOUNDS["auto"][FLOAT32], np.nan_to_num(dw))


@pytest.mark.parametrize("name", ["3x3", "signal", "image"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_dw_keeps_its_bound_where_one_operand_falls_as_the_other_rises(rng, dtype, name):
    layer = DW_LAYERS[name]
    x, dy = (
        (normals(rng, shape, FLOAT64) * 10 ** (sign * 6 * np.cos(np.arange(shape[-1]) / layer.w[-1] / 3))).astype(dtype)
        for shape, sign in ((layer.x, 1), (layer.y, -1))
    )
    verify_dw_bound(name, x, dy)


@pytest.mark.parametrize(("x_scale", "dy_scale"), [(1e-25, 1e10), (1e30, 1e-28), (1e18, 1e17)])
@pytest.mark.parametrize("name", ["3x3", "signal"])
def test_dw_of_extreme_magnitudes(rng, name, x_scale, dy_scale):
    layer = DW_LAYERS[name]
    verify_dw_bound(name, normals(rng, layer.x) * FLOAT32.type(x_scale), normals(rng, layer.y) * FLOAT32.type(dy_scale))


@pytest.mark.parametrize(("turn", "name"), list(enumerate(LAYERS)))
def test_dw_of_whole_numbers_is_exact(rng, turn, name):
    layer = LAYERS[name]
    for dtype, most in (FLOAT32, 20), (FLOAT64, 10 ** (turn % 2 * 3 + 2)):
        x, dy = (rng.integers(-(turn % 2) * most, most, shape).astype(dtype) for shape in (layer.x, layer.y))
        exact = reference.conv_dw(x, layer.w, dy, **layer.options)
        verify_dw(name, x, dy, lambda dw, exact=exact: assert_equal(dw, exact))


def test_a_nan_in_dw_costs_no_second_pass(rng):
    x, dy = normals(rng, SQUARE.x), normals(rng, SQUARE.y)
    x[-1, -1, -1, -1] = np.nan
    dw = convgrad.conv_grad(x, SQUARE.w, dy, padding=1, wrt="w")
    assert chooser.last_run()["dw"].startswith("winograd")
    assert np.isnan(dw).sum() == 64 * 4
