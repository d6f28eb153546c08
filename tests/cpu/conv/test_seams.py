"""Random layers large enough to be cut up, under teams that cut them in very different places."""

from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from support.arrays import BFLOAT16, FLOAT32, FLOAT64, LAYOUTS, integers, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import Layer
from support.strategies import seeds
from support.unit_trial import MODES, RESIDUALS, UnitTrial
from support.unit_trial import images_in as unit_images_in

TEAMS = (1, 3, 29)
few_examples = settings(max_examples=settings.default.max_examples // 4)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_layer(rng, *, sparse):
    """`sparse` allows strides, dilations and padding far beyond the kernel."""
    groups, inputs, outputs = pick(
        rng,
        [
            (1, rng.integers(9, 90), rng.integers(9, 90)),
            (1, rng.integers(1, 4), rng.integers(1, 70)),
            (1, rng.integers(1, 70), rng.integers(1, 4)),
            (pick(rng, [1, 2]), 16 * rng.integers(1, 6), 16 * rng.integers(1, 6)),
            (pick(rng, [16, 48, rng.integers(2, 70)]), 1, pick(rng, [1, 1, 1, 2, 5])),
            (rng.integers(8, 40), rng.integers(2, 9), rng.integers(1, 9)),
        ],
    )
    rank, batch = pick(rng, [1, 2, 3]), rng.integers(1, 6)

    def per_axis(choices):
        return tuple(pick(rng, choices) for _ in range(rank)) if rng.random() < 0.4 else (pick(rng, choices),) * rank

    kernel = per_axis([1, 3, 3, 2, 5, 4, 7][: 9 - 2 * rank])
    stride = per_axis([1, 1, 1, 2, 2, 3] + [5, 9] * (sparse and rank < 3))
    dilation = per_axis([1, 1, 1, 1, 2, 3] + [6, 19] * (sparse and rank < 3))
    padding = per_axis([(0, 0), (0, 0), (1, 1), (2, 0)] + [(11, 3)] * sparse)
    pixels = min(6e6 / (groups * inputs * outputs * prod(kernel)), 3e5 / (groups * max(inputs * prod(stride), outputs)))
    side = (pixels / batch) ** (1 / rank)
    size = [
        (taps - 1) * spacing + 1 + int(step * (2 + side * rng.uniform(0.6, 1.4)))
        for taps, spacing, step in zip(kernel, dilation, stride, strict=True)
    ]
    x, w = (batch, groups * inputs, *size), (groups * outputs, inputs, *kernel)
    return Layer(tuple(map(int, x)), tuple(map(int, w)), stride, padding, dilation)


@few_examples
@given(seeds, st.booleans())
def test_direct_sums_are_exact_wherever_they_are_cut(seed, accumulate):
    rng = np.random.default_rng(seed)
    storages = images_in(pick(rng, LAYOUTS), offset=pick(rng, [0, 0, 1]))
    dtype = pick(rng, [FLOAT32, FLOAT32, FLOAT64, BFLOAT16])
    trial = ConvTrial(random_layer(rng, sparse=True), dtype, integers, storages, accumulate=accumulate)
    trial.verify("direct", thread_counts=TEAMS)


@few_examples
@given(seeds)
def test_bits_do_not_depend_on_the_cuts(seed):
    rng = np.random.default_rng(seed)
    trial = ConvTrial(random_layer(rng, sparse=False), FLOAT32, normals, images_in(pick(rng, LAYOUTS)))
    trial.verify("auto", ("y", "dx", "dw", "dbias"), thread_counts=TEAMS)


@few_examples
@given(seeds)
def test_the_fused_unit_does_not_depend_on_the_cuts(seed):
    rng = np.random.default_rng(seed)
    layer, storages = random_layer(rng, sparse=False), unit_images_in(pick(rng, LAYOUTS))
    trial = UnitTrial(layer, pick(rng, [FLOAT32, FLOAT64]), pick(rng, MODES), pick(rng, RESIDUALS), storages)
    trial.verify("auto", thread_counts=TEAMS)
