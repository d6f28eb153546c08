"""Copies between any two memory orders, with transpose.cu where their fastest axes differ."""

import math
from collections.abc import Iterable

from convgrad._gpu.runtime.arguments import TRANSPOSITION
from convgrad._gpu.runtime.launches import Arguments, Launches, ceil_div
from convgrad._gpu.runtime.views import Ints, View, merged_axes, walk
from convgrad._gpu.slices import item_variant, slice_grad

_SIDE = 32
_SHORTEST_SIDE = 8  # a tile that is emptier than this costs more than scattered reads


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
    tiles = math.prod([ceil_div(read.length, _SIDE), ceil_div(written.length, _SIDE), *(a.length for a in others)])
    fields = dict(target=target, source=source, tiles=tiles, others=walk(others))
    for name, axis in ("read", read), ("written", written):
        fields[name] = dict(tiles=ceil_div(axis.length, _SIDE), length=axis.length, step=axis.steps)
    arguments = Arguments(TRANSPOSITION, fields, max(target.reach, source.reach), len(others))
    shared = _SIDE * (_SIDE + 1) * target.dtype.itemsize
    launches.add("transpose.cu", "transpose", tiles, arguments, shared, **item_variant(target, source))


def dense_copy(launches: Launches, source: View, order: Iterable[int] | None = None, shape: Ints | None = None) -> View:
    """A larger `shape` has zeros after the source, along each axis."""
    target = launches.scratch(shape or source.shape, source.dtype, order)
    copy(launches, source, target)
    return target
