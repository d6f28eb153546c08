# Which cells of an image its padding repeats. A position counts from the start of the padded image, and a cell from the
# start of the image itself. For 4 cells with 3 of padding on each side:
#
#     position     0 1 2   3 4 5 6   7 8 9
#     edge         0 0 0   0 1 2 3   3 3 3
#     wrap         1 2 3   0 1 2 3   0 1 2      with a period of size
#     symmetric    2 1 0   0 1 2 3   3 2 1      2 * size
#     reflect      3 2 1   0 1 2 3   2 1 0      2 * (size - 1)
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_PAD_EDGE, CONVGRAD_PAD_REFLECT, CONVGRAD_PAD_SYMMETRIC, CONVGRAD_PAD_WRAP
from convgrad._core.problem cimport Border
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, floor_div
from convgrad._cpu.tensor.strided cimport DEPTH, Box


# Evenly spaced positions whose cells are evenly spaced too, so that one strided copy can take them.
cdef struct CellRun:
    int64_t first  # the first position's cell
    int64_t step  # in cells: negative in a mirror image, and 0 where one cell repeats
    int64_t count
    bint is_inside  # the positions lie in the image itself, not in its padding


cdef inline CellRun cell_run_at(const Border* border, int axis, int64_t position, int64_t spacing,
                                int64_t max_count) noexcept nogil:
    # The run that starts at `position` and takes every `spacing`-th one, up to the next edge of the image or of one of
    # its copies. `axis` counts the spatial axes from 0.
    require(spacing > 0 and max_count > 0 and border.size[axis] > 0)
    cdef int64_t size = border.size[axis]
    cdef int64_t at = position - border.before[axis]
    cdef int64_t period = size
    if border.mode != CONVGRAD_PAD_WRAP:
        period = 2 * (size - 1) if border.mode == CONVGRAD_PAD_REFLECT else 2 * size
    cdef CellRun run = CellRun(first=at, step=spacing, count=max_count, is_inside=0 <= at < size)
    if at < 0:
        run.count = min(max_count, ceil_div(-at, spacing))
    if not run.is_inside:
        if border.mode == CONVGRAD_PAD_EDGE or size == 1:
            return CellRun(first=clamp(at, 0, size - 1), step=0, count=run.count, is_inside=False)
        run.first -= floor_div(at, period) * period

    # A period is the image, and then its mirror image if the mode has one.
    cdef bint is_mirrored = run.first >= size
    run.count = min(run.count, ceil_div((period if is_mirrored else size) - run.first, spacing))
    if is_mirrored:
        run.first, run.step = period - run.first - (border.mode == CONVGRAD_PAD_SYMMETRIC), -spacing
    if run.count == 1:
        run.step = 0  # times an array's step, a large one could overflow
    return run


cdef inline int64_t keep_within(CellRun* run, int64_t low, int64_t high) noexcept nogil:
    # Shortens the run to its cells in [low, high), which may be none, and returns how many it drops from its start.
    cdef int64_t first = 0
    cdef int64_t end = run.count if low <= run.first < high else 0
    if run.step > 0:
        first, end = ceil_div(low - run.first, run.step), ceil_div(high - run.first, run.step)
    elif run.step < 0:
        first = ceil_div(run.first - high + 1, -run.step)
        end = ceil_div(run.first - low + 1, -run.step)
    first = clamp(first, 0, run.count)
    run.first, run.count = run.first + first * run.step, clamp(end, first, run.count) - first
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
