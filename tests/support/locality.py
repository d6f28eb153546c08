"""The bound on each entry of y and dx, and images that strain it."""

import numpy as np
from ml_dtypes import finfo

from support import reference
from support.arrays import FLOAT64, HALF_TYPES
from support.reference import Window, float64, per_channel


def _peaks(image, w, size, groups, backward, **geometry):
    """For each entry of the result, the largest magnitude that it reads under a tap whose weights are not all 0."""
    window = Window(size, w.shape[2:], **geometry)
    cells = np.abs(float64(image)).reshape(len(image), groups, -1, *image.shape[2:]).max(axis=2)[:, :, None]
    counts = (float64(w) != 0).reshape(groups, -1, *w.shape[1:]).any(axis=1 if backward else 2)
    peaks = np.zeros((len(image), *counts.shape[:2], *(size if backward else window.output)))
    for tap, outputs, inputs in window.taps():
        read, written = (outputs, inputs) if backward else (inputs, outputs)
        counted = counts[tap].reshape(groups, -1, *[1] * len(size))
        peaks[written] = np.maximum(peaks[written], np.where(counted, cells[read], 0))
    return peaks.reshape(len(image), -1, *peaks.shape[3:])


class LocalBound:
    """What conv of `image` may give; or, with `x_shape`, conv_transpose."""

    def __init__(self, image, w, options, x_shape=None, algorithm="auto"):
        weights = np.abs(float64(w)).reshape(options["groups"], -1, w.shape[1], np.prod(w.shape[2:]))
        if x_shape:
            self.exact, sums = reference.conv_dx(x_shape, w, image, **options), weights.sum(axis=(1, 3))
        else:
            self.exact, sums = reference.conv(image, w, **options), weights.sum(axis=(2, 3))
        self.peaks = _peaks(image, w, (x_shape or image.shape)[2:], backward=bool(x_shape), **options)
        share = 1e-12 if image.dtype == FLOAT64 else 5e-3 if algorithm == "fast" else 1e-4
        self.allowed = share * self.peaks * per_channel(sums, image.ndim)

    def assert_holds(self, result, name, where=True):
        allowed = self.allowed
        if result.dtype in HALF_TYPES:
            limits = finfo(result.dtype)
            rounding = float(limits.eps) * (np.abs(self.exact) + allowed) + float(limits.smallest_subnormal)
            allowed = allowed + np.where(self.peaks > 0, rounding / 2, 0)
        wrong = where & ~(np.abs(float64(result) - self.exact) <= allowed)
        assert not wrong.any(), f"{wrong.sum()} entries of {name} break the bound, first at {np.argwhere(wrong)[0]}"


def _pixels(shape):
    return (shape[0], 1, *shape[2:])


def _patches(rng, shape):
    """A mask of boxes, a few pixels wide."""
    mask = rng.random(_pixels(shape)) < 0.4
    for axis in range(2, len(shape)):
        mask = mask.take(np.cumsum(rng.random(shape[axis]) < 0.15) % shape[axis], axis)
    return mask


# Each takes a generator, a shape and the largest power of ten that it may use.
IMAGES = {
    "holes": lambda rng, shape, _: rng.standard_normal(shape) * _patches(rng, shape),
    "lone pixels": lambda rng, shape, _: rng.standard_normal(shape) * (rng.random(_pixels(shape)) < 0.02),
    "lone cells": lambda rng, shape, power: 10**power * (rng.random(shape) < 0.02 / shape[1]),
    "fill values": lambda rng, shape, power: np.where(_patches(rng, shape), -(10**power), rng.standard_normal(shape)),
    "outliers": lambda rng, shape, power: np.where(rng.random(shape) < 0.02 / shape[1], 10**power, rng.random(shape)),
    "heavy tails": lambda rng, shape, power: (
        rng.standard_normal(shape) * 10 ** (power * (2 * rng.random(_pixels(shape)) ** 8 - 1))
    ),
    # Equal channels under equal weights round every addition the same way, and the steps straddle any threshold.
    "low steps": lambda rng, shape, _: np.broadcast_to(
        rng.choice([-1, 1], _pixels(shape))
        * rng.uniform(0.9, 1, _pixels(shape))
        / np.where(_patches(rng, shape), 1, 2 ** rng.uniform(0, 8, (shape[0], 1, shape[2], *[1] * (len(shape) - 3)))),
        shape,
    ),
}


def _one_tap(rng, shape):
    tap = np.zeros(shape[2:])
    tap.flat[rng.choice([0, -1])] = rng.uniform(0.5, 1)
    return np.broadcast_to(tap, shape)


FILTERS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.5, 1)),
    "one tap": _one_tap,
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 2 / np.prod(shape[1:])),
}
