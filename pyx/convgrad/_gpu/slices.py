"""Launches slices.cu: the slice gradient, of which copying and zeroing are special cases."""

from collections.abc import Sequence
from typing import NamedTuple

from convgrad._gpu.runtime.arguments import SLICE
from convgrad._gpu.runtime.launches import Arguments, Launches, blocks_for
from convgrad._gpu.runtime.views import View, is_aligned, kind_of


class _Axis(NamedTuple):
    length: int
    stride: int
    start: int
    selected: int
    dx_step: int
    dy_step: int


def item_variant(*views: View) -> dict[str, int]:
    """For a kernel that only moves data. A complex number need only be aligned as its parts are."""
    size = views[0].dtype.itemsize
    alignment = min(size, 8)
    while any(view.address % alignment for view in views):
        alignment //= 2
    return {"ITEM_BYTES": size, "ITEM_ALIGNMENT": alignment}


def _joined_axes(dx: View, dy: View, start: Sequence[int], stride: Sequence[int]) -> list[_Axis]:
    """Fastest first. An axis that is selected whole joins the next if both arrays run on."""
    axes: list[_Axis] = []
    for a in reversed(dx.order):
        if dx.shape[a] == 1 == dy.shape[a]:
            continue
        axis = _Axis(dx.shape[a], stride[a], start[a], dy.shape[a], dx.steps[a], dy.steps[a])
        if axes and axes[-1].selected == (whole := axes[-1].length) and axis.stride == 1:
            inner = axes[-1]
            if axis.dx_step == whole * inner.dx_step and (axis.selected < 2 or axis.dy_step == whole * inner.dy_step):
                axes[-1] = _Axis(whole * axis.length, 1, whole * axis.start, whole * axis.selected, *inner[4:])
                continue
        axes.append(axis)
    return axes or [_Axis(1, 1, 0, 1, 0, 0)]


def slice_grad(
    launches: Launches, dy: View, dx: View, start: Sequence[int], stride: Sequence[int], accumulate: bool = False
) -> None:
    """Strides are at least 1."""
    if dx.size == 0:
        return
    fastest, *others = _joined_axes(dx, dy, start, stride)
    width = max(16 // dx.dtype.itemsize, 1)
    if fastest.dx_step != 1 or fastest.length % width or not is_aligned(dx, [axis.dx_step for axis in others], width):
        width = 1
    axes = [axis._asdict() for axis in (fastest._replace(length=fastest.length // width), *others)]
    whole = fastest.stride == fastest.dy_step == 1 and fastest.start % width == fastest.selected % width == 0
    dy_in_packs = whole and is_aligned(dy, [axis.dy_step for axis in others], width)
    fields = dict(dx=dx, dy=dy, packs=dx.size // width, rank=len(axes), axis=axes, dy_in_packs=dy_in_packs)
    arguments = Arguments(SLICE, fields, max(dx.reach, dy.reach), len(axes))
    variant = {"KIND": kind_of(dx.dtype)} if accumulate else item_variant(dx, dy)
    launches.add("slices.cu", "slice_grad", blocks_for(dx.size // width), arguments, WIDTH=width, **variant)


def fill_with_zeros(launches: Launches, target: View) -> None:
    target = target.batched()
    nothing = target._replace(shape=(0, *target.shape[1:]))
    slice_grad(launches, nothing, target, [0] * len(target.shape), [1] * len(target.shape))
