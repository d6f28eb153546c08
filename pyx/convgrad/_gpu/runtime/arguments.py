"""A kernel's argument: the flat list of 8-byte values that its struct in cuda_src is made of."""

import math
import struct
from collections.abc import Sequence
from typing import Self

from convgrad._gpu.runtime.views import Axis, DType, View

# As in elements.cuh.
KINDS = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}
SHORT_REACH = 2**30  # below this, a launch has 32-bit indices
FEW_AXES, MANY_AXES = 4, 64


def kind_of(dtype: DType) -> int:
    return KINDS[dtype.type.__name__]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Arguments:
    """`reach` bounds every count, position and offset that the kernel will form; `rank` bounds its walks."""

    def __init__(self, reach: int, rank: int = 0) -> None:
        self.index_bits = 32 if reach < SHORT_REACH else 64
        self.most_axes = FEW_AXES if rank <= FEW_AXES else MANY_AXES
        self._values: list[int] = []

    def numbers(self, *values: int) -> Self:
        self._values += values
        return self

    def doubles(self, *values: float) -> Self:
        return self.numbers(*struct.unpack(f"{len(values)}q", struct.pack(f"{len(values)}d", *values)))

    def pointers(self, *views: View | None) -> Self:
        return self.numbers(*[0 if view is None else view.address for view in views])

    def divisors(self, *values: int) -> Self:
        for value in values:
            shift = (value - 1).bit_length()
            multiplier = (((1 << shift) - value) << self.index_bits) // value + 1
            self._values += value, multiplier - (multiplier >> 63 << 64), shift
        return self

    def vector(self, view: View | None) -> Self:
        return self.numbers(0, 0, 0) if view is None else self.numbers(view.address, kind_of(view.dtype), *view.steps)

    def image(self, view: View) -> Self:
        return self.numbers(view.address, *view.steps)

    def walk(self, axes: Sequence[Axis], arrays: int) -> Self:
        self.numbers(math.prod([axis.length for axis in axes]), len(axes))
        for axis in axes:
            self.divisors(axis.length).numbers(*axis.steps)
        return self.unused_axes(len(axes), 3 + arrays)

    def unused_axes(self, used: int, values_per_axis: int) -> Self:
        return self.numbers(*[0] * ((self.most_axes - used) * values_per_axis))

    def pack(self) -> bytes:
        return struct.pack(f"{len(self._values)}q", *self._values)
