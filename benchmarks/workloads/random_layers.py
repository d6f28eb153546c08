"""Plausible convolution layers, drawn at random: mostly what networks hold, with a long tail of what they could."""

import random
from math import prod

from benchmarks.workloads.layers import Conv
from benchmarks.workloads.problems import LAYOUTS, Problem

CHANNELS = (1, 2, 3, 4, 6, 8, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
BATCHES = (1, 1, 2, 4, 8, 16, 32, 64, 128)
KERNELS = (1, 1, 1, 2, 3, 3, 3, 3, 3, 4, 5, 5, 7, 7, 9, 11, 16)
LONG_KERNELS = (15, 31, 64, 128)
LARGEST_SIDES = {1: 32_000, 2: 320, 3: 96}
PRODUCTS = range(10**5, 2 * 10**9)  # in a pass
MOST_ELEMENTS = 2**23  # in an operand


def _draw(rng: random.Random, name: str) -> Conv:
    rank = rng.choice((1, 2, 2, 2, 3))
    taps = rng.choice(KERNELS + LONG_KERNELS * (rank == 1))
    kernel = tuple(taps if rng.random() < 0.9 else 1 for _ in range(rank))
    stride = rng.choice((1, 1, 1, 1, 1, 2, 2, 2, 3, 4, taps))
    dilation = rng.choice((1,) * 8 + (2, 2, 4, 12))
    # An axis of one tap has nothing to dilate, and PyTorch corrupts its heap on some layers that try.
    dilations = tuple(dilation if length > 1 else 1 for length in kernel)
    is_padded = rng.random() < 0.7
    padding = tuple(is_padded * gap * (length // 2) for gap, length in zip(dilations, kernel, strict=True))
    ins, outs = rng.choice(CHANNELS), rng.choice(CHANNELS)
    groups = rng.choice((1, 1, 1, 1, 1, ins, ins, rng.choice((2, 4, 8, 32))))
    if groups == ins > 1:
        outs = ins * rng.choice((1, 1, 1, 2))
    ins, outs = max(ins // groups, 1), max(outs // groups, 1)
    side = round(LARGEST_SIDES[rank] ** rng.random())
    x, w = (rng.choice(BATCHES), groups * ins, *[side] * rank), (groups * outs, ins, *kernel)
    return Conv(name, "other", x, w, stride, padding, dilations, groups)


def random_problem(seed: int, operation: str) -> Problem:
    rng = random.Random(seed)
    while True:
        layer = _draw(rng, f"seed {seed}")
        is_small = max(map(prod, (layer.x, layer.w, layer.y))) <= MOST_ELEMENTS
        if min(layer.y) > 0 and is_small and prod(layer.y) * prod(layer.w[1:]) in PRODUCTS:
            return Problem(operation, layer, rng.choice(LAYOUTS))
