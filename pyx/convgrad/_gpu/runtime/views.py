"""Arrays as the launchers see them, and the order in which a kernel should visit their elements."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from convgrad._core.order import dense_steps, moving_axes

Ints: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

BATCH, CHANNEL = 0, 1  # an image's axes are [batch, channel, depth, height, width]
WIDEST_PACK = 16  # in bytes
_KINDS = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3}  # as in elements.cuh


def kind_of(dtype: DType) -> int:
    return _KINDS[dtype.type.__name__]


@functools.lru_cache(maxsize=1024)
def _still_axes_first(shape: Ints, steps: Ints) -> Ints:
    """The axes from the slowest in memory to the fastest. Those that do not move count as slowest."""
    moving = moving_axes(shape, steps)
    return (*[axis for axis in range(len(shape)) if axis not in moving], *moving)


class View(NamedTuple):
    """Steps count elements. A view does not keep its memory alive."""

    owner: int  # the id of its array, or a negative number for scratch
    address: int
    dtype: DType
    shape: Ints = ()
    steps: Ints = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """Bounds the count of elements, and every offset."""
        return max(self.size, sum(abs(step) * length for length, step in zip(self.shape, self.steps, strict=True)))

    @property
    def order(self) -> Ints:
        return _still_axes_first(self.shape, self.steps)

    def viewed(self, shape: Iterable[int], steps: Iterable[int], offset: int = 0) -> Self:
        shape = tuple(shape)
        steps = tuple([step if length > 1 else 0 for length, step in zip(shape, steps, strict=True)])
        return type(self)(self.owner, self.address + offset * self.dtype.itemsize, self.dtype, shape, steps)

    def transposed(self, axes: Sequence[int]) -> Self:
        return self._replace(shape=tuple([self.shape[a] for a in axes]), steps=tuple([self.steps[a] for a in axes]))

    def batched(self) -> Self:
        return self._replace(shape=(1, *self.shape), steps=(0, *self.steps))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """The same elements in C order, or None if no steps can describe that."""
        if self.size == 0:
            return self.viewed(shape, dense_steps(shape))
        runs = merged_axes(self.shape, [self.steps], range(len(self.shape)))
        steps, left, step = [], 1, 0
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, (step,) = runs.pop(0)
            if left % length:
                return None
            steps.append(step)
            left, step = left // length, step * length
        return self.viewed(shape, reversed(steps))

    def has_packs(self, axis: int, width: int) -> bool:
        """Whether each `width` elements along this axis are adjacent, and aligned for the widest loads."""
        others = [step for other, step in enumerate(self.steps) if other != axis]
        return self.steps[axis] == 1 and self.shape[axis] % width == 0 and is_aligned(self, others, width)

    @property
    def is_planar(self) -> bool:
        """Whether an image's pixels lie closer together than its channels."""
        return self.order[-1] != CHANNEL


def is_aligned(view: View, steps: Iterable[int], width: int) -> bool:
    return view.address % min(WIDEST_PACK, width * view.dtype.itemsize) == 0 and all(
        step % width == 0 for step in steps
    )


class Axis(NamedTuple):
    length: int
    steps: Ints  # one for each array


def merged_axes(shape: Sequence[int], steps: Sequence[Sequence[int]], order: Iterable[int]) -> list[Axis]:
    """The axes in `order`, but fastest first, without those of length 1, and joined where every array runs on."""
    axes: list[Axis] = []
    for axis in reversed(list(order)):
        if shape[axis] == 1:
            continue
        here = tuple([array[axis] for array in steps])
        if axes and here == tuple([step * axes[-1].length for step in axes[-1].steps]):
            axes[-1] = Axis(axes[-1].length * shape[axis], axes[-1].steps)
        else:
            axes.append(Axis(shape[axis], here))
    return axes


def walk(axes: Sequence[Axis]) -> dict[str, Any]:
    """The fields of WALK, in arguments.py."""
    entries = [dict(length=axis.length or 1, step=axis.steps) for axis in axes]
    return dict(count=math.prod([axis.length for axis in axes]), rank=len(axes), axis=entries)
