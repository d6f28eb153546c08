"""Finds an array's memory order, and allocates results in it."""

import functools
import math
from typing import TypeAlias

import numpy as np

from convgrad._core.describe import address_of
from convgrad._core.order import moving_axes, order_of
from convgrad.ops._arrays import is_on_gpu
from convgrad.ops._options import CHANNELS_LAST
from convgrad.ops._types import Array, DType, Shape

# Axes from the slowest in memory to the fastest. None is C order.
Order: TypeAlias = tuple[int, ...] | None

_ALIGNMENT = 64
_SMALL_BYTES = 4096  # below this, aligning costs more than it saves


def memory_order(array: Array, layout: int) -> Order:
    return None if array.flags.c_contiguous else _order_of(array.shape, array.strides, layout)


def other_layout_order(rank: int, layout: int) -> tuple[int, ...]:
    """The order of a buffer in one layout when it is viewed in the other, `layout`."""
    return (0, rank - 1, *range(1, rank - 1)) if layout == CHANNELS_LAST else (0, *range(2, rank), 1)


def is_channels_last(order: Order, layout: int) -> bool:
    """Whether the channels are the fastest axis in memory."""
    if order is None:
        return layout == CHANNELS_LAST
    return order[-1] == (len(order) - 1 if layout == CHANNELS_LAST else 1)


@functools.lru_cache(maxsize=256)
def _order_of(shape: Shape, strides: tuple[int, ...], layout: int) -> Order:
    # An axis that does not move may be long in the result. So the two usual orders are preferred wherever they fit.
    moving = moving_axes(shape, strides)
    if moving == sorted(moving):
        return None
    other = other_layout_order(len(shape), layout)
    return other if moving == [axis for axis in other if axis in moving] else order_of(shape, strides)


@functools.lru_cache(maxsize=256)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def allocate(beside: Array, shape: Shape, dtype: DType, order: Order = None, zeroed: bool = False) -> Array:
    """A new array on the device that `beside` is on."""
    if is_on_gpu(beside):
        _expect_addressable(shape, dtype)
        return beside._beside(shape, dtype, order, zeroed)  # type: ignore[attr-defined, no-any-return]
    if order is not None:
        return allocate(beside, tuple([shape[axis] for axis in order]), dtype, None, zeroed).transpose(inverse(order))
    new = np.zeros if zeroed else np.empty
    size = math.prod(shape) * dtype.itemsize
    if 0 < size < _SMALL_BYTES:
        return new(shape, dtype)
    _expect_addressable(shape, dtype)
    if size == 0:
        return new(shape, dtype)
    try:
        block = new(min(size + _ALIGNMENT, 2**63 - 1), np.uint8)
    except MemoryError:
        raise MemoryError(f"the result of shape {shape} and type {dtype} needs {size} bytes, too many") from None
    return np.ndarray(shape, dtype, block, -address_of(block) % _ALIGNMENT)


@functools.lru_cache(maxsize=256)
def _expect_addressable(shape: Shape, dtype: DType) -> None:
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"the result has shape {shape}, which is too large; expected under 2^63 bytes")
