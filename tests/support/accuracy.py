"""Comparisons: equality, and the error bounds that the manual promises. All of them fail on an unexpected NaN."""

from functools import cached_property

import numpy as np

from support.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from support.reference import float64

BOUNDS = {
    "direct": {FLOAT64: 1e-13, FLOAT32: 2e-6, FLOAT16: 1e-3, BFLOAT16: 8e-3},
    "auto": {FLOAT64: 1e-13, FLOAT32: 2e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3},
    "fast": {FLOAT64: 1e-13, FLOAT32: 3e-4, FLOAT16: 1e-3, BFLOAT16: 8e-3},
}
ALGORITHMS = ("direct", "auto")  # "fast" is "auto" on most layers of these tests, and has tests of its own
FUSED_UNIT_FACTOR = 5
FEW_ELEMENTS = 64


def _norm(array):
    return float(np.linalg.norm(np.ravel(array, order="K")))


def assert_equal(result, expected, name="result"):
    """The same shape and values, with NaN in the same places."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape, f"{name} has the wrong shape"
    with np.errstate(invalid="ignore"):
        wrong = result != expected
        if wrong.any():
            wrong &= (result == result) | (expected == expected)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        example = f"{first} is {result[first]}, not {expected[first]}"
        raise AssertionError(f"{name} is wrong in {wrong.sum()} of {wrong.size} places; {example}")


def same_bits(first, second):
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.itemsize > 8 or first.dtype.kind == "c":  # long doubles hold padding bytes of no meaning
        return np.array_equal(first, second, equal_nan=True)
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))


class Expected:
    """A float64 reference result. `squares()` gives each entry's sum of squared terms; by default it has one term."""

    def __init__(self, values, squares=None):
        self.values = np.asarray(values, np.float64)
        self.squares = squares or (lambda: self.values**2)
        self._rounded = {}

    def plus(self, addend):
        if addend is None:
            return self
        addend = float64(addend)
        return Expected(self.values + addend, lambda: self.squares() + addend**2)

    def where(self, selected):
        return Expected(self.values[selected], lambda: self.squares()[selected])

    @cached_property
    def magnitude(self):
        return _norm(self.values) if self.values.size >= FEW_ELEMENTS else float(np.sqrt(np.sum(self.squares())))

    def rounded(self, dtype):
        if dtype not in self._rounded:
            self._rounded[dtype] = self.values.astype(dtype)
        return self._rounded[dtype]

    def is_typical(self, dtype):
        """False for the rare draw that cancels or piles up so far that one rounding would use up the bound."""
        rounding = _norm(float64(self.rounded(dtype)) - self.values)
        cancels = self.magnitude < 0.2 * np.sqrt(np.sum(self.squares()))
        return not cancels and rounding <= 0.9 * BOUNDS["direct"][dtype] * self.magnitude

    def assert_exact(self, result, name="result"):
        assert_equal(result, self.rounded(result.dtype), name)

    def assert_within(self, bound, result, name="result"):
        assert result.shape == self.values.shape, f"{name} has the wrong shape"
        error = _norm(result.astype(np.float64) - self.values)
        # Written so that a NaN error fails.
        assert error <= bound * self.magnitude, f"{name}: relative error {error / (self.magnitude or 1):.3g} > {bound}"
