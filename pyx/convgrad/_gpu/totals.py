"""Long sums: how many terms an accumulator may take, and totals.cu, which adds up the parts of a sum that was cut."""

import numpy as np

from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, ceil_div
from convgrad._gpu.runtime.views import DType, View, kind_of, merged_axes, walk

RUN_TERMS = 512  # the most that one float32 accumulator takes
_ENTRIES_PER_BLOCK = 32


def real_type(dtype: DType) -> DType:
    """The type that sums of this one are held in."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def sum_type(dtype: DType, terms: int) -> str:
    return "double" if dtype.itemsize == 8 or terms > RUN_TERMS else "float"


def add_up(launches: Launches, partials: View, result: View, accumulate: bool) -> None:
    """`partials` is [cut][entry], with the entries of `result` in C order."""
    if result.size == 0:
        return
    axes = merged_axes(result.shape, [result.steps], range(len(result.shape)))
    fields = dict(partials=partials, cuts=partials.shape[0], cut_step=partials.steps[0], accumulate=accumulate)
    fields |= dict(result=result._replace(steps=(1,)), entries=walk(axes))
    arguments = Arguments(fields, max(partials.reach, result.reach), len(axes))
    blocks = ceil_div(result.size, _ENTRIES_PER_BLOCK)
    launches.add("totals.cu", "totals", blocks, arguments, 8 * THREADS, KIND=kind_of(partials.dtype))
