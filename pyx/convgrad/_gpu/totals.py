"""Long sums: how many terms an accumulator may take, and totals.cu, which adds up the parts of a sum that was cut."""

import math
from typing import Any

import numpy as np

from convgrad._gpu.runtime.arguments import TOTALS
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, bits_to_cover, ceil_div
from convgrad._gpu.runtime.views import DType, View, kind_of, merged_axes, walk

RUN_TERMS = 512  # the most that one float32 accumulator takes
_TERMS_PER_THREAD = 16  # of totals.cu, where a block has the threads
_SECTOR_BITS = 3  # eight neighbouring entries fill a sector


def real_type(dtype: DType) -> DType:
    """The type that sums of this one are held in."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def sum_type(dtype: DType, terms: int) -> str:
    return "double" if dtype.itemsize == 8 or terms > RUN_TERMS else "float"


def add_up(launches: Launches, partials: View, result: View, accumulate: bool, weights: View | None = None) -> None:
    """Sums over the axes that `partials` has before those of `result`. `weights` has its shape."""
    if result.size == 0:
        return
    summed = len(partials.shape) - len(result.shape)
    steps = [partials.steps, weights.steps if weights else (0,) * len(partials.shape), (0,) * summed + result.steps]
    terms = merged_axes(partials.shape, steps[:2], range(summed))
    entries = merged_axes(partials.shape, steps, [axis for axis in partials.order if axis >= summed])
    share_bits = bits_to_cover(ceil_div(math.prod(partials.shape[:summed]), _TERMS_PER_THREAD))
    entry_bits = min(max(bits_to_cover(THREADS) - share_bits, _SECTOR_BITS), bits_to_cover(result.size))
    fields: dict[str, Any] = dict(
        partials=partials, result=result._replace(steps=(1,)), weights=weights and weights._replace(steps=(1,))
    )
    fields |= dict(entry_bits=entry_bits, accumulate=accumulate, terms=walk(terms), entries=walk(entries))
    reach = max(view.reach for view in (partials, result, weights) if view)
    arguments = Arguments(TOTALS, fields, reach, max(len(terms), len(entries)))
    blocks = ceil_div(result.size, 1 << entry_bits)
    launches.add("totals.cu", "totals", blocks, arguments, 8 * THREADS, KIND=kind_of(partials.dtype))
