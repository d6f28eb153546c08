"""Random forms of ``lax.conv_general_dilated``, and their derivatives, against stock XLA.

The operands are small integers, on which both sums are exact.
"""

import random
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from jax import lax

import convgrad.jax
from support.accuracy import assert_equal

OPERATIONS = {"conv", "conv_transpose", "conv_grad"}
# The operands' type, and the preferred one.
TYPES = [(dtype, None) for dtype in (jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16)]
TYPES += [(jnp.bfloat16, jnp.float32), (jnp.float16, jnp.float32), (jnp.float32, jnp.float64)]
BATCH = 10  # forms that are compiled together


def random_form(seed, types):
    """A function, and its two operands."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    pick, axes = rng.choice, rng.randint(1, 3)
    groups, kind = pick([1, 1, 2, 3]), pick(["feature_group_count", "feature_group_count", "batch_group_count"])
    batch, ins, outs = (pick([1, 2, 3]) for _ in range(3))
    size, kernel = rng.choices(range(1, 12 - 2 * axes), k=axes), rng.choices([1, 2, 3, 3, 7 - axes], k=axes)
    steps = ("window_strides", "lhs_dilation", "rhs_dilation")
    options = {name: rng.choices(pick([[1], [1, 2, 3]]), k=axes) for name in steps}
    options["padding"] = []
    for length, taps, spread, gap in zip(size, kernel, options["lhs_dilation"], options["rhs_dilation"], strict=True):
        low = rng.randint(-2 if length > 3 else 0, 4)
        high = max(rng.randint(-2, 4), (taps - 1) * gap - (length - 1) * spread - low)
        options["padding"].append((low, high))
    lhs = (batch * groups, ins, *size) if kind == "batch_group_count" else (batch, ins * groups, *size)
    specs = [tuple(rng.sample(range(axes + 2), axes + 2)) for _ in range(3)]
    dtype, preferred = pick(types)
    operands = [
        values.integers(-2, 3, shape).transpose(np.argsort(spec)).astype(dtype)
        for shape, spec in zip((lhs, (groups * outs, ins, *kernel)), specs, strict=False)
    ]
    options |= {
        kind: groups,
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "preferred_element_type": preferred,
    }
    return partial(lax.conv_general_dilated, **options), operands


def padded_first(function):
    """The same for stock XLA, which is wrong on some grouped convolutions with negative padding: see seed 112's dx."""
    options = dict(function.keywords)
    edges, gaps, spec = options.pop("padding"), options.pop("lhs_dilation"), options["dimension_numbers"].lhs_spec
    padding = [(0, 0, 0)] * len(spec)
    for place, (low, high), gap in zip(spec[2:], edges, gaps, strict=True):
        padding[place] = low, high, gap - 1
    convolve = partial(lax.conv_general_dilated, padding=[(0, 0)] * len(edges), **options)
    return lambda left, right: convolve(lax.pad(left, np.zeros((), left.dtype), padding), right)


def weights_like(array):
    return (np.arange(array.size).reshape(array.shape) * 7 % 5 - 2).astype(array.dtype)


def differentiated(function):
    """Its results, and the gradients of a weighted sum of them."""

    def both(*operands):
        results, pull_back = jax.vjp(function, *operands)
        return results, pull_back(jax.tree.map(weights_like, results))

    return both


def mapped(function):
    def twice(left, right):
        lefts, rights = jnp.stack([left, -left]), jnp.stack([right, 2 * right])
        cases = ((0, None), lefts, right), ((None, 0), left, rights), ((0, 0), lefts, rights)
        return [jax.vmap(function, axes)(*operands) for axes, *operands in cases]

    return twice


# The transform, the types, and the share of the usual number of examples: XLA takes a while to compile each.
TRANSFORMS = {
    "values": (lambda function: function, TYPES, 0.8),
    "gradients": (differentiated, TYPES[:2], 0.4),
    "second derivatives": (lambda function: differentiated(differentiated(function)), TYPES[1:2], 0.2),
    "vmap of gradients": (lambda function: mapped(differentiated(function)), TYPES[:2], 0.1),
}


def run_together(functions, operands):
    return jax.device_get(jax.jit(lambda pairs: [f(*pair) for f, pair in zip(functions, pairs, strict=True)])(operands))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_random_forms(name, lowered):
    transform, types, share = TRANSFORMS[name]
    seen = Counter()
    for first in range(0, int(share * settings.default.max_examples), BATCH):
        functions, operands = zip(*[random_form(seed, types) for seed in range(first, first + BATCH)], strict=True)

        expected = run_together(map(transform, map(padded_first, functions)), operands)
        with convgrad.jax.enable("direct"):
            found = run_together(map(transform, functions), operands)
        for seed, results in enumerate(zip(found, expected, strict=True), first):
            for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
                assert ours.dtype == theirs.dtype
                assert_equal(ours, theirs, f"seed {seed}")
        seen.update(lowered())
    assert set(seen) - {"it reads nothing but padding"} == OPERATIONS
    assert seen["it reads nothing but padding"] < 0.15 * seen.total()


def gradients_of(function, *shapes):
    operands = [np.random.default_rng(0).standard_normal(shape).astype(np.float32) for shape in shapes]
    return jax.jit(differentiated(function)), operands


def layer(numbers, stride=1, padding="SAME", **options):
    return lambda x, w: lax.conv_general_dilated(
        x, w, [stride] * (x.ndim - 2), padding, dimension_numbers=numbers, **options
    )


FLAX = ("NHWC", "HWIO", "NHWC")
PLAIN, STRIDED = ["conv", "conv", "conv_grad"], ["conv", "conv_grad", "conv_transpose"]
LAYERS = {
    "3x3": (layer(FLAX), (4, 20, 18, 32), (3, 3, 32, 48), PLAIN),
    "channels first": (layer(None, 2), (4, 16, 21, 18), (24, 16, 3, 3), STRIDED),
    "depthwise": (layer(FLAX, 2, feature_group_count=40), (3, 30, 30, 40), (3, 3, 1, 40), STRIDED),
    "grouped": (layer(FLAX, feature_group_count=4), (3, 12, 12, 32), (3, 3, 8, 16), PLAIN),
    "causal": (layer(("NWC", "WIO", "NWC"), padding=[(8, 0)], rhs_dilation=[4]), (2, 300, 16), (3, 16, 16), PLAIN),
    "volume": (layer(("NDHWC", "DHWIO", "NDHWC")), (1, 9, 10, 11, 16), (3, 3, 3, 16, 16), PLAIN),
    "transposed": (partial(lax.conv_transpose, strides=(2, 2), padding="SAME"), (2, 9, 9, 16), (4, 4, 16, 8), STRIDED),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_of_networks_take_their_own_operations(name, lowered):
    function, *shapes, operations = LAYERS[name]
    run, operands = gradients_of(function, *shapes)
    expected = jax.tree.leaves(run(*operands))
    with convgrad.jax.enable():
        for ours, theirs in zip(jax.tree.leaves(run(*operands)), expected, strict=True):
            assert np.linalg.norm(ours - theirs) <= 2e-5 * np.linalg.norm(theirs)
        assert sorted(lowered()) == operations
        assert "convolution(" not in run.lower(*operands).as_text().replace("convgrad_convolution(", "")
