"""The table of medium layers, which reaches every kernel, through conv, conv_grad and conv_transpose."""

import numpy as np
import pytest

from convgrad.ops.explain import _plans
from support.accuracy import ALGORITHMS
from support.arrays import BFLOAT16, FIRST, FLOAT16, FLOAT32, FLOAT_TYPES, LAST, LAYOUTS, Storage, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import FAMILY_LAYERS, MEDIUM_LAYERS, STREAMING_LAYERS

DIRECT_KERNELS = {
    *("channel lanes", "in-place channel lanes", "pixel lanes", "group lanes", "input lanes", "summed pixel lanes"),
    *("im2col tap lanes", "depthwise channel lanes", "depthwise row lanes", "depthwise pixel lanes"),
}
MIXED_STORAGES = {
    "opposite orders": {"x": Storage(LAST), "dx": Storage(LAST), "w": Storage(LAST), "dw": Storage(LAST)},
    "cropped": images_in(LAST, margin=3, offset=1) | {"x": Storage(FIRST, margin=2), "dx": Storage(FIRST, margin=1)},
    "reversed with gaps": {
        "x": Storage(LAST, steps=(-1, 2)),
        "w": Storage(steps=(-1, -1)),
        "dy": Storage(FIRST, steps=(-2,)),
        "y": Storage(LAST, steps=(-1,)),
        "dx": Storage(FIRST, steps=(2, -1)),
        "dw": Storage(LAST, steps=(2,)),
    },
}

every_layer = pytest.mark.parametrize("name", MEDIUM_LAYERS)
every_order = pytest.mark.parametrize("order", LAYOUTS)
every_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


def planned_kernels(layers, dtype, algorithm):
    kernels = set()
    for layer in layers.values():
        for order in LAYOUTS:
            x, w = Storage(order).place(np.zeros(layer.x, dtype)), np.zeros(layer.w, dtype)
            kernels |= {plan["algorithm"] for plan in _plans(x, w, algorithm=algorithm, **layer.options)}
    return kernels


@pytest.mark.parametrize("layers", [MEDIUM_LAYERS, FAMILY_LAYERS], ids=["medium", "families"])
@pytest.mark.cpu_only
def test_the_tables_reach_every_kernel(instruction_set, layers):
    assert planned_kernels(layers, FLOAT32, "direct") == DIRECT_KERNELS
    assert any(kernel.startswith("winograd") for kernel in planned_kernels(layers, FLOAT32, "auto"))
    has_dot = any(kernel.endswith(" bfloat16 dot") for kernel in planned_kernels(layers, BFLOAT16, "direct"))
    assert has_dot == (instruction_set == "avx512_bf16")


@every_order
@every_type
@every_layer
def test_small_integers_give_exact_results(name, dtype, order):
    ConvTrial(MEDIUM_LAYERS[name], dtype, integers, images_in(order), layout=order).verify("direct", thread_counts=[2])


@every_order
@every_layer
def test_float32_is_accurate_and_repeatable(name, order):
    trial = ConvTrial(MEDIUM_LAYERS[name], FLOAT32, normals, images_in(order), layout=order)
    for algorithm in ALGORITHMS:
        trial.verify(algorithm, ("y", "dx", "dw", "dbias"))
    for alone in ("dx", "dw", "dbias", "transposed"):
        trial.verify("auto", [alone], thread_counts=[2])


@every_order
@pytest.mark.parametrize("dtype", [dtype for dtype in FLOAT_TYPES if dtype != FLOAT32], ids=str)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_other_types_are_accurate_and_repeatable(name, dtype, order):
    trial = ConvTrial(FAMILY_LAYERS[name], dtype, normals, images_in(order), layout=order)
    trial.verify("auto")
    trial.verify("direct", thread_counts=[2])


@every_order
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_16_bit_bounds_hold_when_the_mean_is_ten_times_the_spread(name, dtype, order):
    trial = ConvTrial(FAMILY_LAYERS[name], dtype, normals, images_in(order), x_mean=10)
    for algorithm in ALGORITHMS:
        trial.verify(algorithm, ("y", "dw"), thread_counts=[2])


@pytest.mark.parametrize(("turn", "name"), list(enumerate(MEDIUM_LAYERS)), ids=MEDIUM_LAYERS)
@pytest.mark.parametrize("storages", MIXED_STORAGES)
def test_operands_with_strides_of_their_own(name, storages, turn):
    turn += list(MIXED_STORAGES).index(storages)
    dtype, accumulate = FLOAT_TYPES[turn % 4], turn % 3 > 0
    trial = ConvTrial(MEDIUM_LAYERS[name], dtype, normals, MIXED_STORAGES[storages], accumulate=accumulate)
    trial.verify("auto", thread_counts=[2])


@every_order
@every_type
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_accumulating_into_dense_results(name, dtype, order):
    trial = ConvTrial(FAMILY_LAYERS[name], dtype, integers, images_in(order), accumulate=True)
    for algorithm in ALGORITHMS:
        trial.verify(algorithm, thread_counts=[2])


@every_order
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_broadcast_operands(name, order):
    layer = FAMILY_LAYERS[name]
    one_image = Storage(order, steps=(0,) + (1,) * (len(layer.x) - 1))
    one_value = Storage(steps=(0,) * len(layer.x))
    trial = ConvTrial(layer, FLOAT32, integers, images_in(order) | {"x": one_image, "dy": one_value}, seed=1)
    trial.verify("direct", thread_counts=[2])


@every_order
@pytest.mark.parametrize("name", STREAMING_LAYERS)
@pytest.mark.cpu_only
def test_results_larger_than_the_cache(name, order):
    trial = ConvTrial(STREAMING_LAYERS[name], FLOAT32, integers, images_in(order))
    for offset in (0, 1):
        trial.storages = images_in(order, offset=offset)
        trial.verify("direct", ("y", "dx", "dw"), thread_counts=[2])
