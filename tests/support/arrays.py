"""Test data, and ways to lay it out in memory."""

from dataclasses import dataclass
from math import prod

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided

FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = FLOAT_TYPES = tuple(map(np.dtype, (np.float64, np.float32, np.float16, bfloat16)))
HALF_TYPES = (FLOAT16, BFLOAT16)
MOVABLE_TYPES = FLOAT_TYPES + tuple(map(np.dtype, "?bBhHiIlLFDgG"))
FIRST, LAST = LAYOUTS = ("channels_first", "channels_last")


def accumulation_type(dtype):
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def integers(rng, shape, dtype=FLOAT32):
    """Small enough that every sum of products in the tests is exact in float32."""
    return rng.integers(-3, 4, shape, dtype=np.int8).astype(dtype)


def normals(rng, shape, dtype=FLOAT32):
    return rng.standard_normal(shape, dtype=accumulation_type(dtype)).astype(dtype, copy=False)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def to_layout(image, layout):
    """A view of a channels-first image with its axes named as in `layout`."""
    return np.moveaxis(image, 1, -1) if layout == LAST else image


def from_layout(image, layout):
    return np.moveaxis(image, -1, 1) if layout == LAST else image


@dataclass(frozen=True)
class Storage:
    """Where the elements of an array lie in its buffer."""

    order: str | tuple = FIRST  # a layout, or the axes from slowest to fastest
    steps: tuple = ()  # for the last axes: negative reverses, 2 and up leaves gaps, 0 repeats one element
    margin: int = 0  # unused cells at the end of the fastest axis
    offset: int = 0  # unused cells at the start of the buffer
    stray_strides: bool = False  # axes of length 1 get a stride that must never be used

    def _steps(self, ndim):
        return ((1,) * ndim + self.steps)[len(self.steps) :]

    def _axes(self, ndim):
        if isinstance(self.order, tuple):
            return self.order
        return (0, *range(2, ndim), 1) if self.order == LAST and ndim > 2 else tuple(range(ndim))

    def _box(self, shape):
        extents = [extent * abs(step) or 1 for extent, step in zip(shape, self._steps(len(shape)), strict=True)]
        box = [extents[axis] for axis in self._axes(len(shape))]
        return [*box[:-1], box[-1] + self.margin] if box else box

    def cells(self, shape):
        return self.offset + prod(self._box(shape))

    def view(self, buffer, shape):
        """The array inside a flat buffer of cells(shape) elements; repeated axes come out with length 1."""
        box = buffer[self.offset :].reshape(self._box(shape)).transpose(np.argsort(self._axes(len(shape))))
        steps = self._steps(len(shape))
        box = box[(*(slice(n * abs(s) if s else min(n, 1)) for n, s in zip(shape, steps, strict=True)), ...)]
        view = box[(*(slice(None, None, step or 1) for step in steps), ...)]
        if self.stray_strides and view.size and view.ndim:
            strides = [-1_000_003 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True)]
            # as_strided cannot describe bfloat16, so it goes through plain bytes.
            view = as_strided(view.view(f"V{view.itemsize}"), strides=strides).view(view.dtype)
        return view

    def place(self, values):
        """A read-only copy whose unused cells are NaN. Along a repeated axis only the first values are kept."""
        buffer = np.full(self.cells(values.shape) * values.itemsize, 0xFF, np.uint8).view(values.dtype)
        view = self.view(buffer, values.shape)
        view[...] = values[(*map(slice, view.shape), ...)]
        view.flags.writeable = False
        return view if view.shape == values.shape else np.broadcast_to(view, values.shape)


DENSE = Storage()


class Guarded:
    """An `out` array between guard zones. It starts as NaN, or as `initial`, and is 64-byte aligned at offset 0."""

    ZONE_BYTES = 1024
    # A small finite number in every float type: adding to a NaN would leave no trace.
    PATTERN = 0x3C

    def __init__(self, shape, dtype, storage=DENSE, initial=None):
        length = storage.cells(shape) * np.dtype(dtype).itemsize
        self._bytes = np.full(length + 2 * self.ZONE_BYTES, self.PATTERN, np.uint8)
        start = self.ZONE_BYTES - self._bytes.ctypes.data % 64
        self.array = storage.view(self._bytes[start : start + length].view(dtype), shape)
        self.array[...] = self._repeated(0xFF) if initial is None else initial

    def _repeated(self, byte):
        return np.full(self.array.itemsize, byte, np.uint8).view(self.array.dtype).reshape(())

    def take(self):
        """The result, after checking that nothing around or between its elements was written."""
        result = self.array.copy(order="K")
        self.array[...] = self._repeated(self.PATTERN)
        assert self._bytes.min() == self._bytes.max() == self.PATTERN, "memory outside `out` was written"
        return result
