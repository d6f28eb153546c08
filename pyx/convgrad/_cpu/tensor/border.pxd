# Which cells of an image its padding repeats. Positions count from the start of the padded image.
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_PAD_EDGE, CONVGRAD_PAD_REFLECT, CONVGRAD_PAD_SYMMETRIC, CONVGRAD_PAD_WRAP
from convgrad._core.problem cimport Border
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, floor_div
from convgrad._cpu.tensor.strided cimport DEPTH, Box


# Evenly spaced positions whose cells are evenly spaced too.
cdef struct CellRun:
    int64_t first, step, count  # of the cells
    bint is_inside


cdef inline CellRun cell_run_at(const Border* border, int axis, int64_t position, int64_t spacing,
                                int64_t most) noexcept nogil:
    cdef int64_t size = border.size[axis]
    cdef int64_t at = position - border.before[axis]
    cdef int64_t period = size if border.mode == CONVGRAD_PAD_WRAP else 2 * (
        size - (border.mode == CONVGRAD_PAD_REFLECT))
    cdef CellRun found = CellRun(at, spacing, min(most, ceil_div(-at, spacing)) if at < 0 else most, 0 <= at < size)
    if not found.is_inside and (border.mode == CONVGRAD_PAD_EDGE or size == 1):
        return CellRun(clamp(at, 0, size - 1), 0, found.count, False)
    if not found.is_inside:
        found.first -= floor_div(at, period) * period
    found.count = min(found.count, ceil_div((size if found.first < size else period) - found.first, spacing))
    if found.first >= size:
        found.first, found.step = period - found.first - (border.mode == CONVGRAD_PAD_SYMMETRIC), -spacing
    if found.count == 1:
        found.step = 0  # times an array's step, a large one could overflow
    return found


cdef inline int64_t keep_within(CellRun* stretch, int64_t low, int64_t high) noexcept nogil:
    # Keeps its cells from `low` and below `high`, which may be none, and returns how many it drops at its start.
    cdef int64_t first = 0
    cdef int64_t end = stretch.count if low <= stretch.first < high else 0
    if stretch.step > 0:
        first, end = ceil_div(low - stretch.first, stretch.step), ceil_div(high - stretch.first, stretch.step)
    elif stretch.step < 0:
        first = ceil_div(stretch.first - high + 1, -stretch.step)
        end = ceil_div(stretch.first - low + 1, -stretch.step)
    first = clamp(first, 0, stretch.count)
    stretch.first, stretch.count = stretch.first + first * stretch.step, clamp(end, first, stretch.count) - first
    return first


cdef inline Box inside_of(const Border* border, const Box* box) noexcept nogil:
    # The part of a box of positions that is not padding, as a box of the image. Without a border that is all of it.
    cdef Box inside = box[0]
    cdef int64_t start, end
    cdef int axis
    for axis in range(3 if border else 0):
        start = box.start[DEPTH + axis] - border.before[axis]
        start, end = max(start, 0), min(start + box.count[DEPTH + axis], border.size[axis])
        inside.start[DEPTH + axis], inside.count[DEPTH + axis] = start, max(end - start, 0)
    return inside
