"""Launches vol2col.cu and col2vol.cu. `vol` is an image, and `col` is [batch, channel, kd, kh, kw, od, oh, ow]."""

import math
from typing import Any

from convgrad._gpu import border
from convgrad._gpu.epilogue import Epilogue
from convgrad._gpu.runtime.arguments import COL2VOL, VOL2COL
from convgrad._gpu.runtime.geometry import Geometry, WindowAxis
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, blocks_for, ceil_div
from convgrad._gpu.runtime.structs import Struct
from convgrad._gpu.runtime.views import CHANNEL, View, kind_of
from convgrad._gpu.slices import item_variant
from convgrad._gpu.totals import real_type, sum_type
from convgrad._gpu.transpose import copy, dense_copy

_STAGED_CELL_BYTES, _STAGED_SUM_BYTES = 16384, 32768  # as in vol2col.cu and col2vol.cu
_ROWS_AT_ONCE = {"float": 8, "double": 4}  # as in col2vol.cu
_WARP = 32
_STAGED_FROM_STRIDE = 3  # under a shorter one, the L1 cache gathers the cells faster
_SECTOR_CELLS = 8  # taps that lie further apart leave whole sectors unread, so staging would fetch more


def _arguments(struct: Struct, vol: View, col: View, geometry: Geometry, fields: dict[str, Any]) -> Arguments:
    fields |= dict(vol=vol, col=col.transposed((0, 1, 5, 6, 7)), channels=vol.shape[CHANNEL])
    # Rounded up to whole phases, the rows are at most twice as many.
    return Arguments(struct, fields, max(2 * vol.reach, col.reach, *(axis.reach for axis in geometry.axes)))


def _shared_bytes(table_words: int, staged_bytes: int, arguments: Arguments) -> int:
    return THREADS * table_words * arguments.index_bits // 8 + staged_bytes + staged_bytes // 32


def vol2col(launches: Launches, vol: View, col: View, geometry: Geometry) -> None:
    if col.size == 0:
        return
    vol = border.pad(launches, vol, geometry)
    # One pass over the volume makes the many reads of it coalesced.
    if not vol.is_planar and vol.size <= 2 * col.size:
        vol = dense_copy(launches, vol)
    width, rows = geometry.axes[2], math.prod(col.shape[:2] + col.shape[5:7])
    block_rows = min(_STAGED_CELL_BYTES // vol.dtype.itemsize // max(width.input, width.output), THREADS)
    # An empty volume's `input` is no divisor, and the kernel only compares with it.
    axes = [axis._asdict() | dict(input=axis.input or None) for axis in geometry.axes]
    pieces = ceil_div(rows, max(block_rows, 1)) * col.shape[2] * col.shape[3]
    fields = dict(tap_step=col.steps[2:5], axis=axes, rows=rows, block_rows=block_rows, pieces=pieces)
    arguments = _arguments(VOL2COL, vol, col, geometry, fields)
    if block_rows and _STAGED_FROM_STRIDE <= width.stride <= _SECTOR_CELLS * width.kernel:
        name, blocks = "staged_vol2col", pieces
    else:
        name, blocks = "vol2col", blocks_for(rows * width.output)
    launches.add(
        "vol2col.cu", name, blocks, arguments, _shared_bytes(4, _STAGED_CELL_BYTES, arguments), **item_variant(vol, col)
    )


def _folded_axis(axis: WindowAxis, tap_step: int) -> dict[str, Any]:
    counts = dict(input=axis.input, phases=min(axis.stride, axis.input), positions=ceil_div(axis.input, axis.stride))
    shift = axis.dilation // math.gcd(axis.stride, axis.dilation)
    return dict(counts, reach=axis.phases(), shift=shift, output=axis.output, tap_step=tap_step)


def _in_whole_warps(most_groups: int, positions: int) -> int:
    """A warp that ran on into the next phase would read two runs of col, and more sectors."""
    unit = _WARP // math.gcd(_WARP, positions)
    return most_groups // unit * unit or most_groups


def col2vol(launches: Launches, col: View, vol: View, geometry: Geometry, accumulate: bool) -> None:
    if vol.size == 0:
        return
    if geometry.border:
        padded = border.padded_scratch(launches, vol, geometry)
        col2vol(launches, col, padded, geometry._replace(border=None), False)
        border.fold(launches, padded, vol, geometry, Epilogue(accumulate=accumulate))
        return
    # Adding a planar copy afterwards would round twice.
    planar = vol if vol.is_planar or accumulate else launches.scratch(vol.shape, vol.dtype)
    _, height, width = axes = list(map(_folded_axis, geometry.axes, col.steps[2:5]))
    phases = width["phases"] if width["phases"] <= THREADS else 1
    positions = min(ceil_div(width["input"], phases), THREADS // phases)
    columns, rows = phases * positions, math.prod(vol.shape[:3]) * height["phases"] * height["positions"]
    entries = math.prod([ceil_div(axis["reach"]["kernel"], axis["reach"]["tap_period"]) for axis in axes])  # of a cell
    sums = sum_type(vol.dtype, entries)
    most_rows = min(_STAGED_SUM_BYTES // real_type(vol.dtype).itemsize // columns, THREADS)
    row_groups = min(_in_whole_warps(most_rows // _ROWS_AT_ONCE[sums], positions), ceil_div(rows, _ROWS_AT_ONCE[sums]))
    column_blocks = ceil_div(width["input"], columns)
    pieces = ceil_div(rows, row_groups * _ROWS_AT_ONCE[sums]) * column_blocks
    fields = dict(axis=axes, rows=rows, pieces=pieces, accumulate=accumulate, column_blocks=column_blocks)
    fields |= dict(row_groups=row_groups, block_phases=phases, block_positions=positions, block_columns=columns)
    arguments = _arguments(COL2VOL, planar, col, geometry, fields)
    variant = dict(KIND=kind_of(vol.dtype), SUM=sums)
    launches.add("col2vol.cu", "col2vol", pieces, arguments, _shared_bytes(8, _STAGED_SUM_BYTES, arguments), **variant)
    if planar is not vol:
        copy(launches, planar, vol)
