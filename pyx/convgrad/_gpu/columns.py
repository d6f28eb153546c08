"""Launches columns.cu. `vol` is an image, and `col` has the axes [batch, channel, kd, kh, kw, od, oh, ow]."""

import math

from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import Arguments, Launches, blocks_for
from convgrad._gpu.runtime.views import CHANNEL, View, kind_of
from convgrad._gpu.slices import item_variant
from convgrad._gpu.totals import sum_type
from convgrad._gpu.transpose import copy, dense_copy


def _arguments(vol: View, col: View, geometry: Geometry, count: int, accumulate: bool) -> Arguments:
    # An empty volume's `input` is no divisor, and the kernel only compares with it.
    axes = [axis._asdict() | dict(input=axis.input or None) for axis in geometry.axes]
    fields = dict(vol=vol, col=col.transposed((0, 1, 5, 6, 7)), tap_step=col.steps[2:5], axis=axes)
    reach = max(vol.reach, col.reach, *(axis.reach for axis in geometry.axes))
    return Arguments(dict(fields, channels=vol.shape[CHANNEL], count=count, accumulate=accumulate), reach)


def vol2col(launches: Launches, vol: View, col: View, geometry: Geometry) -> None:
    if col.size == 0:
        return
    # One pass over the volume makes the many reads of it coalesced.
    if not vol.is_planar and vol.size <= 2 * col.size:
        vol = dense_copy(launches, vol)
    count = col.size // math.prod(col.shape[2:5])
    arguments = _arguments(vol, col, geometry, count, False)
    launches.add("columns.cu", "vol2col", blocks_for(count), arguments, **item_variant(vol, col))


def col2vol(launches: Launches, col: View, vol: View, geometry: Geometry, accumulate: bool) -> None:
    if vol.size == 0:
        return
    # Adding a planar copy afterwards would round twice.
    planar = vol if vol.is_planar or accumulate else launches.scratch(vol.shape, vol.dtype)
    arguments = _arguments(planar, col, geometry, vol.size, accumulate)
    total = sum_type(vol.dtype, math.prod(col.shape[2:5]))
    launches.add("columns.cu", "col2vol", blocks_for(vol.size), arguments, KIND=kind_of(vol.dtype), SUM=total)
    if planar is not vol:
        copy(launches, planar, vol)
