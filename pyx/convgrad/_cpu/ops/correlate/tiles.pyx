"""Cuts an array of any rank into tiles, and converts them to float64 and their sums back."""

from libc.stdlib cimport llabs

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport Border
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem, Numbers, row_axis
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at

cdef enum:
    SHORTEST_ROW = 16  # cells: a shorter axis, such as that of colours, would leave the vectors half empty
    ROW_START_CELLS = 64  # that could be converted in the time that it takes to start a row
    CROWDED_PITCH = 64  # cells: rows a multiple of this apart share a few of the cache's sets


cdef void order_axes(Correlation* args) noexcept nogil:
    # As the result has them in memory, but for the rows: those are along the innermost axis that is long enough.
    cdef const CorrelateProblem* problem = args.problem
    cdef int* order = args.order
    cdef int axis, place
    args.levels, args.colours = problem.rank, 1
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


cdef void interleave_colours(Correlation* args) noexcept nogil:
    # A short unfiltered axis that fills the gaps between a row's cells, in both arrays, becomes part of the row.
    cdef const CorrelateProblem* problem = args.problem
    cdef int row = row_axis(args)
    cdef int axis = args.order[max(args.levels - 2, 0)]
    if (args.levels > 1 and problem.kernel[axis] == 1 and problem.shape[axis] < SHORTEST_ROW
            and problem.source.step[row] == problem.shape[axis] * problem.source.step[axis]
            and problem.result.step[row] == problem.shape[axis] * problem.result.step[axis]):
        args.levels, args.colours = args.levels - 1, problem.shape[axis]
        args.order[args.levels - 1], args.tile_step[axis] = row, 0


cdef double lay_out(Correlation* args) noexcept nogil:
    # Returns the cells of a tile, which before it has been cut may be too many for the integers that it sets.
    cdef const CorrelateProblem* problem = args.problem
    cdef double cells = args.colours
    cdef int64_t sums = args.colours, length
    cdef int level, axis
    args.tiles = 1
    for level in range(args.levels - 1, -1, -1):
        axis = args.order[level]
        length = round_up(args.extent[axis], args.simd.lanes) if axis == row_axis(args) else args.extent[axis]
        args.tile_extent[axis] = length + problem.kernel[axis] - 1
        if axis == row_axis(args) and args.tile_extent[axis] % CROWDED_PITCH == 0:
            args.tile_extent[axis] += 8
        if cells * args.tile_extent[axis] < 1e17:
            args.tile_step[axis], args.sums_step[axis] = <int64_t>cells * sizeof(double), sums * sizeof(double)
            sums *= length
        cells *= args.tile_extent[axis]
        args.tiles *= ceil_div(problem.shape[axis], args.extent[axis])
    args.cells, args.vectors = <int64_t>min(cells, 1e17), sums // args.simd.lanes
    return cells


cdef int cheapest_cut(const Correlation* args) noexcept nogil:
    # The axis along which halving the tiles adds the least work, or -1. Cells that lie close together stay so.
    cdef const CorrelateProblem* problem = args.problem
    cdef double least = 0
    cdef double cost
    cdef int best = -1
    cdef int level, axis
    for level in range(args.levels):
        axis = args.order[level]
        if args.extent[axis] > (SHORTEST_ROW if axis == row_axis(args) else 1):
            cost = <double>(problem.kernel[axis] - 1) / args.extent[axis]
            if llabs(problem.result.step[axis]) <= llabs(problem.result.step[row_axis(args)]):
                cost += <double>ROW_START_CELLS / args.extent[axis]
            if best < 0 or cost < least:
                best, least = axis, cost
    return best


cdef void cut_tiles(Correlation* args, double max_cells, int64_t min_tiles) noexcept nogil:
    # Goes on from the present `extent`, for as long as it can.
    cdef int axis
    while lay_out(args) > max_cells or args.tiles < min_tiles:
        axis = cheapest_cut(args)
        if axis < 0:
            return
        args.extent[axis] = ceil_div(args.extent[axis], 2)


cdef void find_corner(const Correlation* args, int64_t tile, int64_t* corner) noexcept nogil:
    cdef int64_t count
    cdef int level, axis
    for level in range(args.levels - 1, -1, -1):
        axis = args.order[level]
        count = ceil_div(args.problem.shape[axis], args.extent[axis])
        corner[axis], tile = tile % count * args.extent[axis], tile // count


cdef inline CellRun stretch_along(const CorrelateProblem* problem, int axis, int64_t position,
                                  int64_t most) noexcept nogil:
    cdef int64_t at = position - problem.before[axis]
    cdef Border border
    if 0 <= at < problem.shape[axis]:
        return CellRun(at, 1, min(most, problem.shape[axis] - at), True)
    if problem.mode == CONVGRAD_PAD_ZEROS:
        return CellRun(0, 0, min(most, -at) if at < 0 else most, False)
    border.mode, border.before[0], border.size[0] = problem.mode, problem.before[axis], problem.shape[axis]
    return cell_run_at(&border, 0, position, 1, most)


cdef void gather_row(const Correlation* args, const CellRun* stretch, const char* source, char* tile) noexcept nogil:
    cdef const Numbers* numbers = &args.problem.source
    cdef int64_t step = numbers.step[row_axis(args)]
    cdef int64_t index
    source += stretch.first * step
    if stretch.step == 1 or args.colours == 1:
        args.simd.widen_row(tile, source, stretch.step * step // args.colours, stretch.count * args.colours,
                              numbers.format)
        return
    for index in range(stretch.count):
        args.simd.widen_row(tile + index * args.tile_step[row_axis(args)], source + index * stretch.step * step,
                              step // args.colours, args.colours, numbers.format)


cdef void gather(const Correlation* args, const int64_t* corner, int level, const char* source,
                 char* tile) noexcept nogil:
    # Fills the axes of a tile from this level inward. Both pointers are at their start.
    cdef const CorrelateProblem* problem = args.problem
    cdef int axis = args.order[level]
    cdef int64_t step = problem.source.step[axis]
    cdef int64_t done = 0
    cdef int64_t index
    cdef CellRun stretch
    while done < args.tile_extent[axis]:
        stretch = stretch_along(problem, axis, corner[axis] + done, args.tile_extent[axis] - done)
        if problem.mode == CONVGRAD_PAD_ZEROS and not stretch.is_inside:
            for index in range(stretch.count * args.tile_step[axis] // <int64_t>sizeof(double)):
                (<double*>tile)[index] = problem.cval
        elif axis == row_axis(args):
            gather_row(args, &stretch, source, tile)
        else:
            for index in range(stretch.count):
                gather(args, corner, level + 1, source + (stretch.first + index * stretch.step) * step,
                       tile + index * args.tile_step[axis])
        done, tile = done + stretch.count, tile + stretch.count * args.tile_step[axis]


cdef void scatter(const Correlation* args, const int64_t* corner, int level, char* result,
                  const char* sums) noexcept nogil:
    # The reverse, for those of a tile's sums that lie within the result.
    cdef const CorrelateProblem* problem = args.problem
    cdef int axis = args.order[level]
    cdef int64_t step = problem.result.step[axis]
    cdef int64_t count = min(args.extent[axis], problem.shape[axis] - corner[axis])
    cdef int64_t index
    if axis == row_axis(args):
        args.simd.narrow_row(result + corner[axis] * step, step // args.colours, sums, count * args.colours,
                               problem.result.format)
        return
    for index in range(count):
        scatter(args, corner, level + 1, result + (corner[axis] + index) * step, sums + index * args.sums_step[axis])
