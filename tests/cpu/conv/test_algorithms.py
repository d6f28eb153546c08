"""Every variant of every algorithm, forced onto whatever it accepts. A new one is tested without a change here."""

from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import convgrad
from convgrad._cpu.conv import chooser
from convgrad.ops.explain import _plans
from support.accuracy import same_bits
from support.arrays import FLOAT32, FLOAT_TYPES, LAYOUTS, Guarded, Storage, misaligned, normals
from support.c_calls import conv_through_table
from support.conv_trial import ConvTrial, images_in
from support.layers import BORDERS, FOURIER_LAYERS, MEDIUM_LAYERS, PARTED_LAYERS, SCHEME_LAYERS
from support.machine import INSTRUCTION_SETS, INTEGER_VARIANTS, forcing, using_instruction_set
from support.reference import per_channel
from support.strategies import layers, seeds
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in

VARIANTS = [name for name in chooser.variants() if name not in INTEGER_VARIANTS]  # test_integers.py has those
FOLDERS = [name for name in chooser.FOLDERS if name != "integer"]
LAYERS = MEDIUM_LAYERS | PARTED_LAYERS | SCHEME_LAYERS
# The results that a call makes, and where chooser.last_run reports each.
CALLS = [{"y": "image"}, {"dx": "image"}, {"dx": "image", "dw": "dw", "dbias": None}]


def accepted_passes(variant, layer, operands=None):
    """The operands' type and order matter, since the variant that is chosen for dw may make dx as well."""
    operands = operands or layer
    with forcing(variant):
        plans = _plans(operands.x, operands.w, **layer.options)
    return {plan["pass"] for plan in plans if plan["algorithm"].removesuffix(" bfloat16 dot") == variant}


def suits(variant, layer):
    # A spectrum for each of many pairs of channels is slow, and in float64 passes the memory bound.
    return accepted_passes(variant, layer) and (variant != "fourier" or layer.w[0] * layer.w[1] < 100)


with using_instruction_set(INSTRUCTION_SETS[-1]):  # whose vectors are the narrowest
    PAIRS = [(variant, name) for variant in VARIANTS for name in LAYERS if suits(variant, LAYERS[name])]


def accepted_type(variant, layer, turn):
    """Each in turn. A variant may need operands that it can read as they are, or a number of lanes."""

    def is_accepted(dtype):
        operands = SimpleNamespace(x=np.empty(layer.x, dtype), w=np.empty(layer.w, dtype))
        return accepted_passes(variant, layer, operands)

    with using_instruction_set(INSTRUCTION_SETS[-1]):
        dtypes = list(filter(is_accepted, FLOAT_TYPES))
    return dtypes[turn % len(dtypes)]


def typical_trial(layer, dtype, order, accumulate):
    """The first draw for which the exact results, rounded once, keep to the bounds. A lone 16-bit sum may not."""
    trials = (ConvTrial(layer, dtype, normals, images_in(order), accumulate=accumulate, seed=seed) for seed in range(9))
    return next(trial for trial in trials if trial.layer.w[0] > 2 or trial.expected["dbias"].is_typical(dtype))


def verify_forced(variant, trial, thread_counts):
    """Returns whether the variant has accepted any pass."""
    with using_instruction_set(INSTRUCTION_SETS[-1]):  # on which the trial runs last
        accepted = accepted_passes(variant, trial.layer, trial)
    with forcing(variant):
        for results in CALLS:
            if accepted & results.keys():
                chooser.last_run()
                trial.verify("auto", tuple(results), thread_counts)
                ran = chooser.last_run()
                assert {ran[results[name]] for name in accepted & results.keys()} == {variant}
    return bool(accepted)


def test_every_variant_accepts_several_layers():
    assert len(VARIANTS) >= 10
    assert all([variant for variant, _ in PAIRS].count(each) >= 3 for each in VARIANTS)


@pytest.mark.parametrize(("turn", "variant", "name"), [(turn, *pair) for turn, pair in enumerate(PAIRS)], ids=str)
def test_medium_layers(turn, variant, name):
    dtype, order = accepted_type(variant, LAYERS[name], turn // 2), LAYOUTS[turn % 2]
    trial = typical_trial(LAYERS[name], dtype, order, accumulate=turn % 3 == 0)
    assert verify_forced(variant, trial, (1, 3))


def with_border(turn, name):
    return replace(LAYERS[name], padding=LAYERS[name].padding or 2, padding_mode=BORDERS[turn // 3 % 4])


BORDERED = [
    (turn, variant, name)
    for turn, (variant, name) in list(enumerate(PAIRS))[::3]
    if accepted_passes(variant, with_border(turn, name))
]


def test_every_variant_accepts_a_layer_with_a_border():
    """Except the one that has no pack to put it in."""
    assert {variant for _, variant, _ in BORDERED} == set(VARIANTS) - {"in-place channel lanes"}


@pytest.mark.parametrize(("turn", "variant", "name"), BORDERED, ids=str)
def test_medium_layers_with_a_border(turn, variant, name):
    dtype, order = accepted_type(variant, with_border(turn, name), turn // 12), LAYOUTS[turn % 5 % 2]
    trial = typical_trial(with_border(turn, name), dtype, order, accumulate=turn % 7 < 2)
    assert verify_forced(variant, trial, (1, 3))


@settings(max_examples=3 * settings.default.max_examples)
@given(layers(), st.sampled_from(FLOAT_TYPES), st.sampled_from(LAYOUTS), seeds, st.none() | st.sampled_from(BORDERS))
def test_small_layers(layer, dtype, order, seed, border):
    trial = ConvTrial(replace(layer, padding_mode=border), dtype, normals, images_in(order), seed=seed)
    assume(all(expected.is_typical(dtype) for expected in trial.expected.values()))
    assert any([verify_forced(variant, trial, [2]) for variant in VARIANTS]) or not layer.x[0]


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fused_unit(variant, mode):
    name = next(name for each, name in reversed(PAIRS) if each == variant)
    trial = UnitTrial(LAYERS[name], FLOAT32, mode, "added", unit_images_in(LAYOUTS[0]))
    accepted = accepted_passes(variant, LAYERS[name])
    if accepted == {"dw"} and mode == "infer":
        pytest.skip("inference has no dw")
    with forcing(variant):
        trial.verify("auto", thread_counts=(1, 3))
        if "dx" not in accepted:  # which training makes last
            trial.forward("auto")
    assert chooser.last_run()["dw" if accepted == {"dw"} else "image"] == variant


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize(("variant", "name"), PAIRS[::5], ids=str)
def test_a_bias_and_an_activation(variant, name, order):
    layer = LAYERS[name]
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    with forcing(variant):
        sums = convgrad.conv(trial.x, trial.w, **layer.options)
        y = convgrad.conv(trial.x, trial.w, trial.bias, act="relu", **layer.options)
    assert np.array_equal(y, np.maximum(sums + per_channel(trial.bias, sums.ndim).astype(FLOAT32), 0))


def with_each_kind_of_result(trial):
    """The image, the bias, the result's shape, and whether it is transposed."""
    return (trial.x, trial.bias, trial.layer.y, False), (trial.dy, trial.transposed_bias, trial.layer.x, True)


@pytest.mark.parametrize(("turn", "variant", "name"), [(turn, *pair) for turn, pair in enumerate(PAIRS[::4])], ids=str)
def test_an_added_image_in_any_order_or_in_the_result_itself(turn, variant, name):
    layer = with_border(turn, name) if turn % 5 == 0 else LAYERS[name]
    trial, storage = ConvTrial(layer, FLOAT32, normals, images_in(LAYOUTS[turn % 2])), Storage(LAYOUTS[turn % 2])
    for source, bias, shape, transposed in with_each_kind_of_result(trial):
        z = normals(np.random.default_rng(turn), shape)
        with forcing(variant):
            function = convgrad.conv_transpose if transposed else convgrad.conv
            sums = function(source, trial.w, bias=bias, out=Guarded(shape, FLOAT32, storage).array, **layer.options)
            for order in (*LAYOUTS, None):
                result = Guarded(shape, FLOAT32, storage, z)
                added = Storage(order).place(z) if order else result.array
                conv_through_table(layer, source, trial.w, bias, result.array, transposed=transposed, added=added)
                assert np.array_equal(result.take(), np.maximum(sums + z, 0))


@pytest.mark.parametrize(("turn", "variant", "name"), [(turn, *pair) for turn, pair in enumerate(PAIRS[::3])], ids=str)
def test_a_misaligned_filter_and_bias(turn, variant, name):
    layer, dtype = LAYERS[name], FLOAT_TYPES[turn // 2 % 4]
    trial = ConvTrial(layer, dtype, normals, images_in(LAYOUTS[turn % 2]))
    for source, bias, shape, transposed in with_each_kind_of_result(trial):
        results = np.empty((2, *shape), dtype)
        with forcing(variant):
            for place, result in zip((np.copy, misaligned), results, strict=True):
                conv_through_table(layer, source, place(trial.w), place(bias), result, transposed=transposed)
        assert same_bits(*results)


def test_the_choice_does_not_depend_on_the_order_of_the_algorithms():
    def all_plans():
        return [_plans(layer.x, layer.w, **layer.options) for layer in (LAYERS | FOURIER_LAYERS).values()]

    usual = all_plans()
    assert {plan["algorithm"].split()[0] for plans in usual for plan in plans} >= {"depthwise", "fourier", "winograd"}
    try:
        for folders in permutations(FOLDERS):
            chooser.load(folders)
            assert all_plans() == usual, folders
    finally:
        chooser.load(chooser.FOLDERS)


@pytest.mark.parametrize("folder", sorted(set(FOLDERS) - {"direct"}))
def test_an_algorithm_that_does_not_win_changes_no_choice(folder):
    def choices(layer):  # the scratch also covers the plans to fall back on, where it may well win
        return [plan | {"scratch": 0} for plan in _plans(layer.x, layer.w, **layer.options)]

    usual = {name: choices(layer) for name, layer in (LAYERS | FOURIER_LAYERS).items()}
    try:
        chooser.load([other for other in chooser.FOLDERS if other != folder])
        for name, layer in (LAYERS | FOURIER_LAYERS).items():
            if not any(plan["algorithm"].startswith(folder) for plan in usual[name]):
                assert choices(layer) == usual[name], name
    finally:
        chooser.load(chooser.FOLDERS)


def test_direct_is_never_forced_off_the_plain_sum():
    x, w = np.ones((1, 8, 9, 9), np.float32), np.ones((8, 8, 3, 3), np.float32)
    with forcing("winograd F(4x4, 3x3)"):
        convgrad.conv(x, w, algorithm="direct")
        assert chooser.last_run()["image"].endswith("lanes")
        convgrad.conv(x, w)
        assert chooser.last_run() == {"image": "winograd F(4x4, 3x3)"}
