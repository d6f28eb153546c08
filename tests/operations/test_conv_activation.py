"""conv and conv_transpose with `act`, on every family of kernels."""

from dataclasses import replace

import numpy as np
import pytest

import convgrad
from convgrad._activations import ACTIVATIONS
from support import reference
from support.accuracy import BOUNDS, FUSED_UNIT_FACTOR, Expected, assert_equal, same_bits
from support.arrays import BFLOAT16, FLOAT32, FLOAT_TYPES, LAYOUTS, Guarded, Storage, integers, normals
from support.layers import FAMILY_LAYERS, FOURIER_LAYERS, POINTWISE_LAYERS, STREAMING_LAYERS, Layer
from support.machine import check_everywhere
from support.reference import per_channel

SLOPE = 0.25
NAMED = reference.ACTIVATIONS[1:]
# Those with whole vectors of channels are summed in place in the result, where that is aligned.
LAYERS = FAMILY_LAYERS | {
    "1x1 in whole vectors": POINTWISE_LAYERS["1x1 in whole vectors"],
    "strided, in whole vectors": Layer((2, 16, 9, 11), (32, 16, 2, 2), stride=2),
    "groups in whole vectors": Layer((2, 32, 7, 5), (32, 16, 2, 3), padding=1),
    "depthwise with a multiplier": Layer((2, 16, 9, 16), (32, 1, 3, 3), padding=1),
    "depthwise, one pixel wide": Layer((3, 16, 21, 1), (16, 1, 3, 1), padding=(1, 0)),
    "unread pixels": Layer((2, 5, 12, 13), (6, 5, 2, 2), stride=2, dilation=3),
    "a border": Layer((2, 9, 11, 12), (10, 9, 3, 3), padding=2, padding_mode="wrap"),
    "a long filter": next(iter(FOURIER_LAYERS.values())),
}


class Trial:
    def __init__(self, layer, dtype, values, order, has_bias, scale=1):
        rng = np.random.default_rng(0)
        self.layer, self.dtype = layer, dtype
        self.x, self.y = (Storage(order).place(values(rng, shape, dtype)) for shape in (layer.x, layer.y))
        self.w = (values(rng, layer.w, np.dtype(np.float64)) * scale).astype(dtype)
        self.y_bias, self.x_bias = (values(rng, s[1:2], dtype) if has_bias else None for s in (layer.y, layer.x))
        self.sums = {
            "conv": reference.conv(self.x, self.w, self.y_bias, **layer.options),
            "conv_transpose": reference.conv_dx(layer.x, self.w, self.y, **layer.options),
        }
        if has_bias:
            self.sums["conv_transpose"] += per_channel(reference.float64(self.x_bias), len(layer.x))

    def run(self, y=None, x=None, **options):
        options |= self.layer.options
        size = self.layer.x[2:]
        return {
            "conv": convgrad.conv(self.x, self.w, self.y_bias, out=y, **options),
            "conv_transpose": convgrad.conv_transpose(self.y, self.w, size, bias=self.x_bias, out=x, **options),
        }


def test_the_table_has_the_activations_that_are_tested():
    assert tuple(ACTIVATIONS) == reference.ACTIVATIONS
    assert tuple(name for name, entry in ACTIVATIONS.items() if entry.saves_mask) == reference.MASKED
    assert tuple(name for name, entry in ACTIVATIONS.items() if entry.needs_input) == reference.CURVES


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize(("turn", "name"), list(enumerate(LAYERS)))
def test_a_relu_of_whole_numbers_is_exact(turn, name, order):
    act = reference.MASKED[turn % 3]
    trial = Trial(LAYERS[name], FLOAT32, integers, order, has_bias=turn % 4 != 3)

    def check(results):
        for function, result in results.items():
            Expected(reference.activate(trial.sums[function], act, SLOPE)).assert_exact(result, function)

    check_everywhere(lambda: trial.run(act=act, slope=SLOPE, algorithm="direct"), check, (1, 3))


@pytest.mark.parametrize("act", NAMED)
@pytest.mark.parametrize(("turn", "name"), list(enumerate(LAYERS)))
def test_every_activation_is_accurate(turn, name, act):
    turn += NAMED.index(act)
    layer, dtype = LAYERS[name], FLOAT_TYPES[turn % 4]
    spread = 3 / np.sqrt(np.prod(layer.w[1:]))  # so that the sums lie on both sides of every kink
    trial = Trial(layer, dtype, normals, LAYOUTS[turn // 4 % 2], has_bias=turn % 3 != 0, scale=spread)
    for function, result in trial.run(act=act, slope=SLOPE).items():
        expected = Expected(reference.activate(trial.sums[function], act, SLOPE))
        expected.assert_within(FUSED_UNIT_FACTOR * BOUNDS["auto"][dtype], result, function)


@pytest.mark.cpu_only
@pytest.mark.parametrize("act", [None, "silu"])
@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("layer", [*LAYERS.values(), *STREAMING_LAYERS.values()], ids=[*LAYERS, *STREAMING_LAYERS])
def test_the_bits_do_not_depend_on_whether_the_result_is_aligned(layer, order, act):
    trial, results = Trial(layer, FLOAT32, normals, order, has_bias=True), []
    for offset in (0, 1):
        y, x = (Guarded(shape, FLOAT32, Storage(order, offset=offset)) for shape in (layer.y, layer.x))
        trial.run(y.array, x.array, act=act)
        results.append((y.take(), x.take()))
    assert all(map(same_bits, *results))
    Expected(reference.activate(trial.sums["conv"], act)).assert_within(BOUNDS["auto"][FLOAT32], results[0][0])


def test_the_sum_is_activated_before_it_is_rounded():
    # The sum, -257, would round to -256, and three quarters of that to -192.
    x, w = np.array([[[-256, -1]]], BFLOAT16), np.ones((1, 1, 2), BFLOAT16)
    assert convgrad.conv(x, w, act="leaky_relu", slope=0.75).item() == -193


@pytest.mark.parametrize("act", NAMED)
def test_values_that_are_not_finite_go_through_as_in_normalize(act):
    x = np.float32([[[np.nan, np.inf, -np.inf, -1e30, -2, 0, 7]]])
    unchanged = convgrad.BatchNorm.identity(1)
    expected, _ = convgrad.normalize(x, unchanged, mode="infer", eps=0, act=act)
    assert_equal(convgrad.conv(x, np.ones((1, 1, 1), FLOAT32), act=act), expected)


def test_an_empty_batch():
    trial = Trial(replace(LAYERS["a border"], x=(0, 9, 11, 12)), FLOAT32, normals, LAYOUTS[0], has_bias=True)
    assert [result.shape for result in trial.run(act="gelu").values()] == [trial.layer.y, trial.layer.x]


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [convgrad.conv, convgrad.conv_transpose])
@pytest.mark.parametrize(
    ("dtype", "options", "error", "words"),
    [
        (FLOAT32, {"act": "relu", "accumulate": True}, ValueError, "accumulate is set together with an activation"),
        (np.complex64, {"act": "relu"}, ValueError, "act is 'relu' for complex64"),
        (FLOAT32, {"act": "tanh"}, ValueError, "act is 'tanh'; expected one of None, 'relu'"),
        (FLOAT32, {"act": True}, TypeError, "act is True"),
        (FLOAT32, {"act": "leaky_relu", "slope": np.nan}, ValueError, "slope is nan"),
        (FLOAT32, {"act": "leaky_relu", "slope": "0.1"}, TypeError, "slope is '0.1'"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(function, dtype, options, error, words):
    out = np.full((1, 1, 3), 5, dtype)
    with pytest.raises(error, match=words):
        function(np.ones((1, 1, 3), dtype), np.ones((1, 1, 1), dtype), out=out, **options)
    assert out.tolist() == [[[5, 5, 5]]]
