"""One layer's operands, run through conv, conv_grad and conv_transpose and held against the reference."""

import numpy as np

import convgrad
from support import reference
from support.accuracy import BOUNDS, Expected
from support.arrays import DENSE, FIRST, Guarded, Storage, integers, to_layout
from support.machine import THREAD_COUNTS, check_everywhere
from support.reference import float64, per_channel, sum_per_channel

IMAGES = ("x", "dy", "y", "dx", "transposed")


def images_in(order, **details):
    return dict.fromkeys(IMAGES, Storage(order, **details))


def expected_y(x, w, options):
    return Expected(
        reference.conv(x, w, **options), lambda: reference.conv(float64(x) ** 2, float64(w) ** 2, **options)
    )


def expected_dx(x_shape, w, dy, options):
    return Expected(
        reference.conv_dx(x_shape, w, dy, **options),
        lambda: reference.conv_dx(x_shape, float64(w) ** 2, float64(dy) ** 2, **options),
    )


def expected_dw(x, w_shape, dy, options):
    return Expected(
        reference.conv_dw(x, w_shape, dy, **options),
        lambda: reference.conv_dw(float64(x) ** 2, w_shape, float64(dy) ** 2, **options),
    )


def expected_channel_sums(terms):
    terms = float64(terms)
    return Expected(sum_per_channel(terms), lambda: sum_per_channel(terms**2))


class ConvTrial:
    """`storages` maps an operand (x, w, bias, dy) or a result (y, dx, dw, dbias, transposed) to its Storage.

    Arrays are held channels-first; `layout` only says how the calls see them.
    """

    def __init__(self, layer, dtype, values, storages, *, layout=FIRST, accumulate=False, x_mean=0, seed=0):
        self.layer, self.dtype, self.storages = layer, dtype, storages
        self.layout, self.accumulate, self.is_exact = layout, accumulate, values is integers
        rng = np.random.default_rng(seed)

        def operand(name, shape, mean=0):
            drawn = values(rng, shape, dtype)
            return storages.get(name, DENSE).place((float64(drawn) + mean).astype(dtype) if mean else drawn)

        self.x, self.w, self.dy = operand("x", layer.x, x_mean), operand("w", layer.w), operand("dy", layer.y)
        self.bias, self.transposed_bias = operand("bias", layer.w[:1]), operand("bias", layer.x[1:2])

        dx = expected_dx(layer.x, self.w, self.dy, layer.options)
        expected = {
            "y": expected_y(self.x, self.w, layer.options).plus(per_channel(self.bias, len(layer.x))),
            "dx": dx,
            "dw": expected_dw(self.x, layer.w, self.dy, layer.options),
            "dbias": expected_channel_sums(self.dy),
            "transposed": dx.plus(per_channel(self.transposed_bias, len(layer.x))),
        }
        self.initial = {name: values(rng, e.values.shape, dtype) for name, e in expected.items() if accumulate}
        self.expected = {name: e.plus(self.initial.get(name)) for name, e in expected.items()}

    def run(self, algorithm, names):
        guarded = {
            name: Guarded(
                self.expected[name].values.shape, self.dtype, self.storages.get(name, DENSE), self.initial.get(name)
            )
            for name in names
        }
        out = {name: to_layout(g.array, self.layout) if name in IMAGES else g.array for name, g in guarded.items()}
        x, dy = to_layout(self.x, self.layout), to_layout(self.dy, self.layout)
        options = self.layer.options | {"layout": self.layout, "algorithm": algorithm, "accumulate": self.accumulate}
        if "y" in names:
            convgrad.conv(x, self.w, self.bias, out=out["y"], **options)
        if wrt := tuple(name[1:] for name in names if name.startswith("d")):
            convgrad.conv_grad(x, self.w, dy, wrt=wrt, out=tuple(out["d" + name] for name in wrt), **options)
        if "transposed" in names:
            convgrad.conv_transpose(dy, self.w, bias=self.transposed_bias, out=out["transposed"], **options)
        return {name: g.take() for name, g in guarded.items()}

    def verify(self, algorithm, names=None, thread_counts=THREAD_COUNTS):
        def check(results):
            for name, result in results.items():
                if self.is_exact and algorithm == "direct":
                    self.expected[name].assert_exact(result, name)
                else:
                    self.expected[name].assert_within(BOUNDS[algorithm][self.dtype], result, name)

        check_everywhere(lambda: self.run(algorithm, names or tuple(self.expected)), check, thread_counts)
