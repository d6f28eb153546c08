"""Filters a tile at a time, for what the kernels do not take as it is: integers, other types, and a constant border."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from convgrad._borders import stretches
from convgrad.ndimage._stencil import MOST_PLAIN_TAPS, Array, Stencil
from convgrad.ops.threads import get_num_threads, threads

_FEWEST_CELLS = 2**19  # in a tile, for its work to outweigh the time that it spends in Python
_TILE_BYTES = 2**22
_MOST_LARGE_TILES = 4  # at once; further threads work within them
_LEAST_SPANS = 8  # of the filter, that a tile should be long
_SHORTEST_ROW = 1024  # in cells; the rows of memory are cut last
# Of a sum, as a share of the largest magnitude that it reads times those of the weights.
_USUAL_ERRORS = {4: 2e-6, 8: 1e-14}


def _tile_shape(source: Array, kernel: Sequence[int], itemsize: int) -> list[int]:
    """Halves the axis that adds the least overlap, until a tile fits. The threads have no say, so the bits repeat."""
    shape = list(source.shape)
    wanted = math.prod(min(length, _LEAST_SPANS * taps) for length, taps in zip(shape, kernel, strict=True))
    room = max(min(max(_FEWEST_CELLS, 16 * wanted), _TILE_BYTES // itemsize), 4 * math.prod(kernel))

    def cost(axis: int) -> float:
        run = abs(source.strides[axis]) // source.itemsize * shape[axis]
        return float((kernel[axis] - 1) / shape[axis] + _SHORTEST_ROW / (run or _FEWEST_CELLS) / 8)

    while math.prod(length + taps - 1 for length, taps in zip(shape, kernel, strict=True)) > room:
        axis = min((axis for axis, length in enumerate(shape) if length > 1), key=cost)
        shape[axis] -= shape[axis] // 2
    return shape


def _gather(source: Array, box: Sequence[range], stencil: Stencil, cval: Any) -> Array:
    spans = [
        range(cells.start - before, cells.stop + after)
        for cells, (before, after) in zip(box, stencil.padding, strict=True)
    ]
    tile = np.empty_like(source, stencil.weights.dtype, shape=[len(span) for span in spans])
    for runs in product(
        *(stretches(span, length, stencil.mode) for span, length in zip(spans, source.shape, strict=True))
    ):
        places, cells = zip(*runs, strict=True)
        tile[places] = cval if None in cells else source[cells]
    return tile


def _filter_to_integers(tile: Array, sums: Array, stencil: Stencil, peak: float | None, target: Array) -> None:
    """SciPy cuts the fraction off. A sum that is whole but for its rounding errors is first taken for whole."""
    is_signed = peak is None or stencil.weights.min() < 0
    peak = float(np.abs(tile).max()) if peak is None else peak
    largest = peak * float(np.abs(stencil.weights).sum(dtype=np.float64))
    error = _USUAL_ERRORS[tile.itemsize] * largest
    if not error < 0.25:  # the plain sum of whole numbers has none
        stencil.apply(tile, sums, algorithm="direct")
    elif is_signed:
        stencil.apply(tile, sums)
        sums += np.copysign(tile.dtype.type(error), sums)
    elif stencil.weights.size <= MOST_PLAIN_TAPS:  # the error of a plain sum of such terms is a share of the sum itself
        stencil._replace(weights=stencil.weights * (1 + _USUAL_ERRORS[tile.itemsize])).apply(
            tile, sums, algorithm="direct"
        )
    else:
        stencil.apply(tile, sums, bias=error)
    with np.errstate(invalid="ignore"):
        if target.dtype.kind == "b":
            sums = sums.astype(np.int64).astype(np.uint8)
        elif (is_signed and target.dtype.kind == "u") or not largest < np.iinfo(target.dtype).max + 1:
            # Like SciPy's, a result that is out of range wraps around. A float's own cast leaves that open.
            sums = (
                sums.astype(np.int32)
                if largest < 2**31
                else np.where(sums < 2**63, sums, sums - 2**64).astype(np.int64)
            )
        np.copyto(target, sums, "unsafe")


def filter_in_tiles(source: Array, target: Array, stencil: Stencil, cval: Any) -> None:
    count, dtype = get_num_threads(), stencil.weights.dtype
    shape = _tile_shape(source, stencil.weights.shape, dtype.itemsize)
    cuts = [
        [range(length)[start : start + step] for start in range(0, length, step)]
        for length, step in zip(source.shape, shape, strict=True)
    ]
    most_tiles = _MOST_LARGE_TILES * _TILE_BYTES // (math.prod(shape) * dtype.itemsize)
    workers = max(min(count, math.prod(map(len, cuts)), most_tiles), 1)
    unpadded = stencil._replace(padding=((0, 0),) * source.ndim)
    peak = (
        max(255, cval)
        if source.dtype.kind in "ub" and source.itemsize == 1 and dtype.kind == "f" and cval >= 0
        else None
    )

    def filter_tile(box: Sequence[range]) -> None:
        tile, part = (
            _gather(source, box, stencil, cval),
            target[tuple([slice(cells.start, cells.stop) for cells in box])],
        )
        sums = part if part.dtype == dtype and part.flags.aligned else np.empty_like(tile, shape=part.shape)
        with threads(count // workers):
            if part.dtype.kind in "biu":
                _filter_to_integers(tile, sums, unpadded, peak, part)
                return
            unpadded.apply(tile, sums)
        if sums is not part:
            with np.errstate(over="ignore"):
                np.copyto(part, sums, "unsafe")

    with ThreadPoolExecutor(workers) as pool:
        list((pool.map if workers > 1 else map)(filter_tile, product(*cuts)))
