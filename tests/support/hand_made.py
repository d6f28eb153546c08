"""Filters that people write by hand, data with structure, and the rules that "auto" keeps on them."""

import numpy as np
from ml_dtypes import finfo

from support import reference
from support.accuracy import assert_equal
from support.arrays import FLOAT64, HALF_TYPES
from support.locality import IMAGES, LocalBound
from support.reference import float64


def radii(kernel):
    """Each tap's distance from the middle, where the sides are 1 away."""
    return np.sqrt(sum(((2 * at + 1) / taps - 1) ** 2 for at, taps in zip(np.indices(kernel), kernel, strict=True)))


def _in_one_channel(rng, shape):
    w = rng.standard_normal(shape)
    w[-1] = w[:, -1] = np.exp(-4 * radii(shape[2:]) ** 2)
    return w


# Each takes a generator and a shape.
FILTERS = {
    "box": lambda rng, shape: np.ones(shape),
    "average": lambda rng, shape: np.full(shape, 1 / np.prod(shape[1:])),
    "disc": lambda rng, shape: np.ones(shape) * (radii(shape[2:]) < 0.9),
    "Gaussian": lambda rng, shape: np.ones(shape) * np.exp(-rng.uniform(1, 12) * radii(shape[2:]) ** 2),
    "causal mask": lambda rng, shape: (
        rng.standard_normal(shape) * (np.arange(np.prod(shape[2:])) <= np.prod(shape[2:]) // 2).reshape(shape[2:])
    ),
    "scattered zeros": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape[2:]) < 0.6),
    "signed whole numbers": lambda rng, shape: rng.integers(-2, 3, shape).astype(float),
    "a Gaussian among others": _in_one_channel,
}


def _pixels(shape):
    return (shape[0], 1, *shape[2:])


def _blobs(rng, shape, power):
    spread = sum((at % 97 / 48 - 1) ** 2 for at in np.indices(shape[2:])) / (len(shape) - 2)
    return rng.uniform(0.5, 1, shape) * 10 ** (-power * spread)


def _with_infinities(rng, shape, _power):
    image = rng.random(shape)
    image.flat[rng.choice(image.size, 4)] = [np.inf, np.inf, -np.inf, np.nan]
    return image


# Each takes a generator, a shape and the largest power of ten that it may use.
DATA = {
    "counts": lambda rng, shape, _: rng.poisson(0.2, shape).astype(float),
    "bright counts": lambda rng, shape, _: rng.integers(0, 16, shape) * (rng.random(_pixels(shape)) < 0.9),
    "counts with fills": lambda rng, shape, power: np.where(
        rng.random(_pixels(shape)) < 0.001, np.round(10**power), rng.poisson(0.2, shape)
    ),
    "stars": lambda rng, shape, power: 10**power * rng.random(shape) * (rng.random(_pixels(shape)) < 0.003),
    "stars on a sky": lambda rng, shape, power: rng.random(shape) + 10**power * (rng.random(_pixels(shape)) < 0.001),
    "holes": lambda rng, shape, power: np.abs(IMAGES["holes"](rng, shape, power)),
    "negative fills": lambda rng, shape, power: np.where(
        rng.random(_pixels(shape)) < 0.002, -(10**power), np.full(shape, 0.7)
    ),
    "blobs": _blobs,
    "infinities": _with_infinities,
}


def is_whole(*arrays):
    return all(np.array_equal(float64(array), np.round(float64(array))) for array in arrays)


class Rules:
    """What conv of `image` has to give; or, with `x_shape`, conv_transpose."""

    def __init__(self, image, w, options, x_shape=None):
        def apply(image, w):
            return reference.conv_dx(x_shape, w, image, **options) if x_shape else reference.conv(image, w, **options)

        self.is_finite = apply(~np.isfinite(float64(image)), np.ones(w.shape)) == 0
        image = np.where(np.isfinite(float64(image)), image, 0).astype(image.dtype)
        self.window = None if "padding_mode" in options else LocalBound(image, w, options, x_shape)
        self.exact = self.window.exact if self.window else apply(image, w)
        has_negative_weight = apply(np.ones(image.shape), float64(w) < 0).any((0, *range(2, w.ndim)), keepdims=True)
        self.is_positive = self.is_finite & ~has_negative_weight & (apply(float64(image) < 0, float64(w) != 0) == 0)
        self.is_whole = np.zeros_like(self.is_finite)
        if is_whole(image, w):
            self.is_whole = apply(abs(float64(image)), abs(float64(w))) < (2**53 if w.dtype == FLOAT64 else 2**24)

    def assert_hold(self, result, direct, name):
        with np.errstate(over="ignore"):
            rounded = self.exact.astype(result.dtype)
        assert_equal(float64(result)[~self.is_finite], float64(direct)[~self.is_finite], f"{name}, where not finite")
        exact = self.is_whole & self.is_finite
        assert_equal(float64(result)[exact], float64(rounded)[exact], f"{name}, where whole")

        limits, within_range = finfo(result.dtype), self.is_finite & (abs(self.exact) < 0.99 * finfo(result.dtype).max)
        share = 1e-12 if result.dtype == FLOAT64 else 1e-4 + float(limits.eps) / 2 * (result.dtype in HALF_TYPES)
        allowed = share * self.exact + np.where(self.exact > 0, float(limits.tiny), 0)
        wrong = self.is_positive & within_range & ~(abs(float64(result) - self.exact) <= allowed)
        assert not wrong.any(), f"{wrong.sum()} entries of {name} are off in proportion, as {np.argwhere(wrong)[0]}"
        if self.window:
            self.window.assert_holds(result, name, within_range)
