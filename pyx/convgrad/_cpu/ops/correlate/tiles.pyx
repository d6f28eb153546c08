"""Cuts an array of any rank into tiles, and converts them to float64 and their sums back."""

from libc.stdlib cimport llabs

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport Border
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem, Numbers, row_axis
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.tensor.border cimport Stretch, stretch_at

cdef enum:
    SHORTEST_ROW = 16  # cells: a shorter axis, such as that of colours, would leave the vectors half empty
    ROW_START_CELLS = 64  # that could be converted in the time that it takes to start a row
    CROWDED_PITCH = 64  # cells: rows a multiple of this apart share a few of the cache's sets


cdef void order_axes(Correlation* task) noexcept nogil:
    # As the result has them in memory, but for the rows: those are along the innermost axis that is long enough.
    cdef const CorrelateProblem* problem = task.problem
    cdef int* order = task.order
    cdef int axis, place
    task.levels, task.colours = problem.rank, 1
    for axis in range(problem.rank):
        place = axis
        while place and llabs(problem.result.step[order[place - 1]]) < llabs(problem.result.step[axis]):
            order[place], place = order[place - 1], place - 1
        order[place] = axis
    cdef int row = problem.rank - 1
    for place in range(problem.rank - 2, -1, -1):
        if problem.shape[order[row]] < min(problem.shape[order[place]], <int64_t>SHORTEST_ROW):
            row = place
    for place in range(row, problem.rank - 1):
        order[place], order[place + 1] = order[place + 1], order[place]


cdef void interleave_colours(Correlation* task) noexcept nogil:
    # A short unfiltered axis that fills the gaps between a row's cells, in both arrays, becomes part of the row.
    cdef const CorrelateProblem* problem = task.problem
    cdef int row = row_axis(task)
    cdef int axis = task.order[max(task.levels - 2, 0)]
    if (task.levels > 1 and problem.kernel[axis] == 1 and problem.shape[axis] < SHORTEST_ROW
            and problem.source.step[row] == problem.shape[axis] * problem.source.step[axis]
            and problem.result.step[row] == problem.shape[axis] * problem.result.step[axis]):
        task.levels, task.colours = task.levels - 1, problem.shape[axis]
        task.order[task.levels - 1], task.tile_step[axis] = row, 0


cdef double lay_out(Correlation* task) noexcept nogil:
    # Returns the cells of a tile, which before it has been cut may be too many for the integers that it sets.
    cdef const CorrelateProblem* problem = task.problem
    cdef double cells = task.colours
    cdef int64_t sums = task.colours, length
    cdef int level, axis
    task.tiles = 1
    for level in range(task.levels - 1, -1, -1):
        axis = task.order[level]
        length = round_up(task.extent[axis], task.leaves.lanes) if axis == row_axis(task) else task.extent[axis]
        task.tile_extent[axis] = length + problem.kernel[axis] - 1
        if axis == row_axis(task) and task.tile_extent[axis] % CROWDED_PITCH == 0:
            task.tile_extent[axis] += 8
        if cells * task.tile_extent[axis] < 1e17:
            task.tile_step[axis], task.sums_step[axis] = <int64_t>cells * sizeof(double), sums * sizeof(double)
            sums *= length
        cells *= task.tile_extent[axis]
        task.tiles *= ceil_div(problem.shape[axis], task.extent[axis])
    task.cells, task.vectors = <int64_t>min(cells, 1e17), sums // task.leaves.lanes
    return cells


cdef int cheapest_cut(const Correlation* task) noexcept nogil:
    # The axis along which halving the tiles adds the least work, or -1. Cells that lie close together stay so.
    cdef const CorrelateProblem* problem = task.problem
    cdef double least = 0
    cdef double cost
    cdef int best = -1
    cdef int level, axis
    for level in range(task.levels):
        axis = task.order[level]
        if task.extent[axis] > (SHORTEST_ROW if axis == row_axis(task) else 1):
            cost = <double>(problem.kernel[axis] - 1) / task.extent[axis]
            if llabs(problem.result.step[axis]) <= llabs(problem.result.step[row_axis(task)]):
                cost += <double>ROW_START_CELLS / task.extent[axis]
            if best < 0 or cost < least:
                best, least = axis, cost
    return best


cdef void cut_tiles(Correlation* task, double most_cells, int64_t fewest_tiles) noexcept nogil:
    # Goes on from the present `extent`, for as long as it can.
    cdef int axis
    while lay_out(task) > most_cells or task.tiles < fewest_tiles:
        axis = cheapest_cut(task)
        if axis < 0:
            return
        task.extent[axis] = ceil_div(task.extent[axis], 2)


cdef void find_corner(const Correlation* task, int64_t tile, int64_t* corner) noexcept nogil:
    cdef int64_t count
    cdef int level, axis
    for level in range(task.levels - 1, -1, -1):
        axis = task.order[level]
        count = ceil_div(task.problem.shape[axis], task.extent[axis])
        corner[axis], tile = tile % count * task.extent[axis], tile // count


cdef inline Stretch stretch_along(const CorrelateProblem* problem, int axis, int64_t position,
                                  int64_t most) noexcept nogil:
    cdef int64_t at = position - problem.before[axis]
    cdef Border border
    if 0 <= at < problem.shape[axis]:
        return Stretch(at, 1, min(most, problem.shape[axis] - at), True)
    if problem.mode == CONVGRAD_PAD_ZEROS:
        return Stretch(0, 0, min(most, -at) if at < 0 else most, False)
    border.mode, border.before[0], border.size[0] = problem.mode, problem.before[axis], problem.shape[axis]
    return stretch_at(&border, 0, position, 1, most)


cdef void gather_row(const Correlation* task, const Stretch* stretch, const char* source, char* tile) noexcept nogil:
    cdef const Numbers* numbers = &task.problem.source
    cdef int64_t step = numbers.step[row_axis(task)]
    cdef int64_t index
    source += stretch.first * step
    if stretch.step == 1 or task.colours == 1:
        task.leaves.widen_row(tile, source, stretch.step * step // task.colours, stretch.count * task.colours,
                              numbers.format)
        return
    for index in range(stretch.count):
        task.leaves.widen_row(tile + index * task.tile_step[row_axis(task)], source + index * stretch.step * step,
                              step // task.colours, task.colours, numbers.format)


cdef void gather(const Correlation* task, const int64_t* corner, int level, const char* source,
                 char* tile) noexcept nogil:
    # Fills the axes of a tile from this level inward. Both pointers are at their start.
    cdef const CorrelateProblem* problem = task.problem
    cdef int axis = task.order[level]
    cdef int64_t step = problem.source.step[axis]
    cdef int64_t done = 0
    cdef int64_t index
    cdef Stretch stretch
    while done < task.tile_extent[axis]:
        stretch = stretch_along(problem, axis, corner[axis] + done, task.tile_extent[axis] - done)
        if problem.mode == CONVGRAD_PAD_ZEROS and not stretch.is_inside:
            for index in range(stretch.count * task.tile_step[axis] // <int64_t>sizeof(double)):
                (<double*>tile)[index] = problem.cval
        elif axis == row_axis(task):
            gather_row(task, &stretch, source, tile)
        else:
            for index in range(stretch.count):
                gather(task, corner, level + 1, source + (stretch.first + index * stretch.step) * step,
                       tile + index * task.tile_step[axis])
        done, tile = done + stretch.count, tile + stretch.count * task.tile_step[axis]


cdef void scatter(const Correlation* task, const int64_t* corner, int level, char* result,
                  const char* sums) noexcept nogil:
    # The reverse, for those of a tile's sums that lie within the result.
    cdef const CorrelateProblem* problem = task.problem
    cdef int axis = task.order[level]
    cdef int64_t step = problem.result.step[axis]
    cdef int64_t count = min(task.extent[axis], problem.shape[axis] - corner[axis])
    cdef int64_t index
    if axis == row_axis(task):
        task.leaves.narrow_row(result + corner[axis] * step, step // task.colours, sums, count * task.colours,
                               problem.result.format)
        return
    for index in range(count):
        scatter(task, corner, level + 1, result + (corner[axis] + index) * step, sums + index * task.sums_step[axis])
