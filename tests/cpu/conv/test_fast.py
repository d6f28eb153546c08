"""Which passes take integers under algorithm="fast". All others compute what "auto" does."""

import numpy as np
import pytest

import convgrad
from convgrad._cpu.conv import chooser
from convgrad._cpu.runtime import processor
from convgrad.ops.explain import _plans
from support import c_table
from support.accuracy import same_bits
from support.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, LAST, LAYOUTS, Guarded, integers, normals
from support.c_table import API, OK, sized, tensor, window
from support.conv_trial import ConvTrial, images_in
from support.footprint import MIB
from support.layers import Layer
from support.machine import INTEGER_VARIANTS, STAND_IN, using_instruction_set
from support.unit_trial import UnitTrial
from support.unit_trial import images_in as unit_images_in

every_order = pytest.mark.parametrize("order", LAYOUTS)
PASSES = {"y", "dx", "dw"}
POINTWISE = Layer((3, 192, 14, 14), (256, 192, 1, 1))
STRIDED = Layer((2, 128, 30, 30), (160, 128, 3, 3), stride=2)


@pytest.fixture(autouse=True)
def stand_in():
    """Whether a real processor's integers pay depends on its make."""
    with using_instruction_set(STAND_IN):
        yield


def passes_in_integers(trial):
    """The others must have the bits of "auto"."""
    found = set()
    for name in PASSES:
        chooser.last_run()
        result = trial.run("fast", [name])[name]
        if set(chooser.last_run().values()) <= set(INTEGER_VARIANTS):
            found.add(name)
        else:
            assert same_bits(result, trial.run("auto", [name])[name]), name
    return found


def with_zeros(array, rng, share):
    return np.where(rng.random(array.shape) < share, 0, array).astype(array.dtype)


@every_order
@pytest.mark.parametrize("layer", [POINTWISE, STRIDED], ids=["1x1", "strided"])
def test_wide_layers_take_integers_and_only_when_asked(layer, order):
    trial = ConvTrial(layer, FLOAT32, normals, images_in(order))
    assert passes_in_integers(trial) == PASSES
    assert convgrad.explain(trial.x, trial.w, algorithm="fast", **layer.options).count("int16") == 3
    assert "int16" not in convgrad.explain(trial.x, trial.w, **layer.options)
    trial.verify("fast", thread_counts=(1, 3))


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(Layer((2, 128, 24, 24), (128, 128, 3, 3), padding=1), id="Winograd in two axes"),
        pytest.param(Layer((2, 192, 500), (192, 192, 3), padding=1), id="Winograd in one axis"),
        pytest.param(Layer((2, 128, 28, 28), (128, 1, 3, 3)), id="depthwise"),
        pytest.param(Layer((2, 3, 96, 96), (8, 3, 7, 7), stride=2), id="few channels"),
        pytest.param(Layer((1, 512, 3, 3), (512, 512, 1, 1)), id="few pixels"),
        pytest.param(Layer((1, 64, 8, 8), (64, 64, 1, 1)), id="little work"),
    ],
)
def test_layers_that_would_not_gain(layer):
    assert not passes_in_integers(ConvTrial(layer, FLOAT32, normals, {}))


def test_dx_takes_integers_also_where_one_thread_would_make_it_in_the_pass_for_dw():
    layer = Layer((3, 64, 40, 15), (256, 64, 1, 1))
    trial, results = ConvTrial(layer, FLOAT32, normals, images_in(LAST)), []
    with convgrad.threads(1):
        assert any(plan["with_dw"] for plan in _plans(trial.x, trial.w))
    for count in (1, 2, 12):
        with convgrad.threads(count):
            results.append(trial.run("fast", ("dx", "dw"))["dx"])
        assert chooser.last_run()["image"] in INTEGER_VARIANTS
    assert all(same_bits(result, results[0]) for result in results)


def test_the_types_that_take_integers():
    """The stand-in has a dot product of bfloat16 too, which is the faster."""
    for dtype, expected in (FLOAT64, set()), (FLOAT16, PASSES), (BFLOAT16, set()):
        assert passes_in_integers(ConvTrial(Layer((4, *POINTWISE.x[1:]), POINTWISE.w), dtype, normals, {})) == expected


def test_a_processor_without_them_computes_what_auto_does():
    processor.use_instruction_set("baseline")
    assert not passes_in_integers(ConvTrial(POINTWISE, FLOAT32, normals, {}))


@pytest.mark.parametrize(("operand", "unaffected"), [("x", "dx"), ("dy", "y"), ("w", "dw")])
def test_many_zeros_are_skipped_instead(operand, unaffected, rng):
    trial = ConvTrial(POINTWISE, FLOAT32, normals, {})
    dense = getattr(trial, operand)
    for share, expected in (0.2, PASSES), (0.85, {unaffected}):
        setattr(trial, operand, with_zeros(dense, rng, share))
        assert passes_in_integers(trial) == expected


@pytest.mark.parametrize(
    ("mode", "act", "takes_integers"),
    [("frozen", "relu", False), ("frozen", "leaky_relu", True), ("train", "relu", True)],
)
def test_the_zeros_of_a_fused_units_gradient_count_too(mode, act, takes_integers):
    trial = UnitTrial(POINTWISE, FLOAT32, mode, "plain", unit_images_in(LAST), act=act)
    trial.inputs["bias"] = -1.5 * np.abs(trial.inputs["scale"])  # which leaves about a tenth above 0
    chooser.last_run()
    trial.run("fast")
    assert {variant in INTEGER_VARIANTS for variant in chooser.last_run().values()} == {takes_integers}


def test_counts_blurs_and_masks_keep_what_auto_promises():
    assert not passes_in_integers(ConvTrial(STRIDED, FLOAT32, integers, {}))
    trial = ConvTrial(STRIDED, FLOAT32, normals, {})
    weights = trial.w
    for trial.w in np.abs(weights), weights * np.tri(3, dtype=FLOAT32):
        assert passes_in_integers(trial) == {"dw"}


@pytest.mark.parametrize("share", [0, 0.9])
def test_the_c_table_works_in_the_scratch_of_a_dry_run_whatever_the_values(share, rng):
    trial = ConvTrial(STRIDED, FLOAT32, normals, {})
    trial.x, trial.dy = with_zeros(trial.x, rng, share), with_zeros(trial.dy, rng, share)
    dx, dw = np.empty_like(trial.x), np.empty_like(trial.w)
    options = sized(c_table.ConvOptions, window=window(stride=2), groups=1, algorithm=c_table.ALGORITHM_FAST)
    arguments = *map(tensor, (trial.x, trial.w, trial.dy, dx, dw)), None, options
    dry = sized(c_table.Context, dry_run=1)
    assert API.conv_grad(dry, *arguments) == OK
    scratch = Guarded((dry.scratch_needed,), np.uint8)
    context = sized(c_table.Context, scratch=scratch.array.ctypes.data, scratch_bytes=dry.scratch_needed)
    assert API.conv_grad(context, *arguments) == OK
    assert context.scratch_needed == dry.scratch_needed
    assert {variant in INTEGER_VARIANTS for variant in chooser.last_run().values()} == {share == 0}
    scratch.take()
    expected = trial.run("fast", ("dx", "dw"))
    assert same_bits(dx, expected["dx"])
    assert same_bits(dw, expected["dw"])
    options.algorithm += 1
    assert API.conv_grad(context, *arguments) == c_table.VALUE_ERROR


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize(
    "layer",
    [
        Layer((512, 256, 512, 512), (128, 256, 1, 1)),
        Layer((8, 512, 99, 99, 99), (512, 512, 4, 4, 4), stride=4),
        Layer((1, 128, 10**8), (2048, 128, 16), stride=16),
    ],
)
def test_large_layers_stay_within_the_memory_bound(layer, threads):
    with convgrad.threads(threads):
        plans = _plans(layer.x, layer.w, algorithm="fast", **layer.options)
    assert any(plan["algorithm"] in INTEGER_VARIANTS for plan in plans)
    assert max(plan["scratch"] for plan in plans) <= (64 + 4 * threads) * MIB + 16 * np.prod(layer.w) * 4
