"""Copies between any two memory orders, with transpose.cu where their fastest axes differ."""

import math
from collections.abc import Iterable

from convgrad._gpu.runtime.arguments import TRANSPOSITION
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, bits_to_cover, ceil_div
from convgrad._gpu.runtime.views import Ints, View, merged_axes, walk
from convgrad._gpu.slices import item_variant, slice_grad

_TILE_ELEMENTS, _TILE_WIDE_ELEMENTS = 4096, 1024  # a thread needs many, as finding its first takes long
_SHORTEST_SIDE = 8  # a tile that is emptier than this costs more than scattered reads


def _tile_sides(read: int, written: int, itemsize: int) -> tuple[int, int]:
    """For axes of these lengths. A tile is square, unless one is too short for that; the other then makes up for it."""
    area = _TILE_ELEMENTS if itemsize <= 4 else _TILE_WIDE_ELEMENTS
    # The long side has at most an element for each thread.
    short = min(max(1 << bits_to_cover(min(read, written)), area // THREADS), math.isqrt(area))
    return (short, area // short) if read <= written else (area // short, short)


def copy(launches: Launches, source: View, target: View) -> None:
    if target.size == 0:
        return
    axes = merged_axes(target.shape, [target.steps, source.steps], target.order)
    read = min(axes, key=lambda axis: abs(axis.steps[1]) or math.inf, default=None)
    if (
        source.shape != target.shape
        or read is None
        or read is axes[0]
        or min(read.length, axes[0].length) < _SHORTEST_SIDE
    ):
        slice_grad(launches, source, target, [0] * len(target.shape), [1] * len(target.shape))
        return
    written, others = axes[0], [axis for axis in axes[1:] if axis is not read]
    read_side, written_side = _tile_sides(read.length, written.length, target.dtype.itemsize)
    tiles = (
        ceil_div(read.length, read_side)
        * ceil_div(written.length, written_side)
        * math.prod([a.length for a in others])
    )
    fields = dict(target=target, source=source, tiles=tiles, others=walk(others))
    for name, axis, side in ("read", read, read_side), ("written", written, written_side):
        fields[name] = dict(tiles=ceil_div(axis.length, side), length=axis.length, step=axis.steps)
    arguments = Arguments(TRANSPOSITION, fields, max(target.reach, source.reach), len(others))
    shared = written_side * (read_side + 1) * target.dtype.itemsize
    variant = item_variant(target, source) | dict(READ_SIDE=read_side, WRITTEN_SIDE=written_side)
    launches.add("transpose.cu", "transpose", tiles, arguments, shared, **variant)


def dense_copy(launches: Launches, source: View, order: Iterable[int] | None = None, shape: Ints | None = None) -> View:
    """A larger `shape` has zeros after the source, along each axis."""
    target = launches.scratch(shape or source.shape, source.dtype, order)
    copy(launches, source, target)
    return target
