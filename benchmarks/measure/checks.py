"""Distances between a result and its reference. Each is NaN or infinite where they cannot be compared."""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Distance = Callable[[Any, Any], float]  # of the result found from the one expected, which have the same shape

SKETCH_BUCKETS = 64
SKETCH_WIDTH = SKETCH_BUCKETS * 67


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _ratio(error: Any, scale: Any) -> float:
    return float(error / scale) if scale else inf if error else 0.0


def relative_norm(found: Array, expected: Array) -> float:
    """The norm of the error, over that of the expected result."""
    # Not np.linalg.norm, which would leave BLAS threads spinning beside the first contender's.
    error, size = (np.square(np.abs(each)).sum() for each in (_widened(found) - expected, _widened(expected)))
    return float(np.sqrt(_ratio(error, size)))


def relative_norm_where_finite(found: Array, expected: Array) -> float:
    """For operands with NaN or Inf, which must reach the same entries of both."""
    finite = np.isfinite(expected)
    return relative_norm(found[finite], expected[finite]) if (np.isfinite(found) == finite).all() else inf


def largest_error(found: Array, expected: Array) -> float:
    return float(np.abs(_widened(found) - expected).max())


def largest_relative_error(found: Array, expected: Array) -> float:
    """The largest error, over the largest expected magnitude."""
    return _ratio(largest_error(found, expected), np.abs(expected).max())


def sketch(array: Array) -> Array:
    """Sums every element, under random signs, into a few buckets (a count sketch).

    That keeps distances: two sketches differ by about the same relative norm as the arrays do, wherever the wrong
    elements lie.
    """
    flat: Array = np.ravel(array).astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)
    rows = flat.size // SKETCH_WIDTH
    whole_rows, rest = flat[: rows * SKETCH_WIDTH].reshape(rows, SKETCH_WIDTH), flat[rows * SKETCH_WIDTH :]
    signs = np.random.default_rng(0).choice([-1, 1], SKETCH_WIDTH + rows).astype(flat.dtype)
    # einsum, because a matrix product would leave BLAS threads spinning beside the contender's.
    folded = np.einsum("r,rw->w", signs[SKETCH_WIDTH:], whole_rows).astype(np.float64)
    folded[: rest.size] += rest
    buckets: Array = (folded * signs[:SKETCH_WIDTH]).reshape(-1, SKETCH_BUCKETS).sum(axis=0)
    return buckets
