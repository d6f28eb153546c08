"""Divides an array of any rank into tiles, converts a tile to float64, and converts its sums back.

arguments.pxd draws a tile.
"""

from libc.stdlib cimport llabs

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport Border
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem, Numbers, row_axis
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at

cdef enum:
    SHORTEST_ROW = 16  # cells: a shorter axis, such as that of colours, would leave the vectors half empty
    ROW_START_CELLS = 64  # that could be converted in the time that it takes to start a row
    CROWDED_PITCH = 64  # cells: rows a multiple of this apart share a few of the cache's sets
    LINE_CELLS = 8  # doubles in a cache line, by which such rows are lengthened

cdef double MAX_COUNTED_CELLS = 1e17  # whose bytes still fit an int64


cdef void order_axes(Correlation* args) noexcept nogil:
    # Sets `order` to the result's memory order, except that the rows run along the innermost axis that is long enough,
    # or along the longest if none is.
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
    # Makes a short axis that is not filtered part of the row, if it fills the gaps between the row's cells in both
    # arrays. A row of an RGB image is then r g b r g b ..., and its taps lie 3 cells apart.
    cdef const CorrelateProblem* problem = args.problem
    cdef int row = row_axis(args)
    cdef int axis = args.order[max(args.levels - 2, 0)]
    cdef bint is_short_and_unfiltered = problem.kernel[axis] == 1 and problem.shape[axis] < SHORTEST_ROW
    if (args.levels > 1 and is_short_and_unfiltered
            and problem.source.step[row] == problem.shape[axis] * problem.source.step[axis]
            and problem.result.step[row] == problem.shape[axis] * problem.result.step[axis]):
        args.levels, args.colours = args.levels - 1, problem.shape[axis]
        args.order[args.levels - 1], args.tile_step[axis] = row, 0


cdef double lay_out_tile(Correlation* args) noexcept nogil:
    # Sets a tile's extents, steps and counts from `extent`, and returns its cells. Until the tiles have been divided,
    # those may be too many for an integer, and the steps are then not all set.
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
            args.tile_extent[axis] += LINE_CELLS
        if cells * args.tile_extent[axis] < MAX_COUNTED_CELLS:
            args.tile_step[axis], args.sums_step[axis] = <int64_t>cells * sizeof(double), sums * sizeof(double)
            sums *= length
        cells *= args.tile_extent[axis]
        args.tiles *= ceil_div(problem.shape[axis], args.extent[axis])
    args.cells, args.vectors = <int64_t>min(cells, MAX_COUNTED_CELLS), sums // args.simd.lanes
    return cells


cdef int cheapest_axis(const Correlation* args) noexcept nogil:
    # The axis along which halving the tiles adds the least work, or -1 if none can be halved. The work is the overlap
    # of the halves, and for an axis that lies within the rows in memory, the starting of more rows.
    cdef const CorrelateProblem* problem = args.problem
    cdef double best_cost = 0
    cdef double cost
    cdef int best = -1
    cdef int level, axis
    for level in range(args.levels):
        axis = args.order[level]
        if args.extent[axis] > (SHORTEST_ROW if axis == row_axis(args) else 1):
            cost = <double>(problem.kernel[axis] - 1) / args.extent[axis]
            if llabs(problem.result.step[axis]) <= llabs(problem.result.step[row_axis(args)]):
                cost += <double>ROW_START_CELLS / args.extent[axis]
            if best < 0 or cost < best_cost:
                best, best_cost = axis, cost
    return best


cdef void divide_tiles(Correlation* args, double max_cells, int64_t min_tiles) noexcept nogil:
    # Halves `extent` until a tile has at most `max_cells` and there are at least `min_tiles`, or it can go no further.
    cdef int axis
    while lay_out_tile(args) > max_cells or args.tiles < min_tiles:
        axis = cheapest_axis(args)
        if axis < 0:
            return
        args.extent[axis] = ceil_div(args.extent[axis], 2)


cdef void find_corner(const Correlation* args, int64_t tile, int64_t* corner) noexcept nogil:
    # Sets `corner` to the index of the tile's first result.
    require(0 <= tile < args.tiles)
    cdef int64_t count
    cdef int level, axis
    for level in range(args.levels - 1, -1, -1):
        axis = args.order[level]
        count = ceil_div(args.problem.shape[axis], args.extent[axis])
        corner[axis], tile = tile % count * args.extent[axis], tile // count


cdef inline CellRun run_along(const CorrelateProblem* problem, int axis, int64_t position,
                              int64_t max_count) noexcept nogil:
    # cell_run_at for any axis of the source, and for constant padding too, where only the run's count has a meaning.
    cdef int64_t at = position - problem.before[axis]
    cdef Border border
    if 0 <= at < problem.shape[axis]:
        return CellRun(first=at, step=1, count=min(max_count, problem.shape[axis] - at), is_inside=True)
    if problem.mode == CONVGRAD_PAD_ZEROS:
        return CellRun(first=0, step=0, count=min(max_count, -at) if at < 0 else max_count, is_inside=False)
    border.mode, border.before[0], border.size[0] = problem.mode, problem.before[axis], problem.shape[axis]
    return cell_run_at(&border, 0, position, 1, max_count)


cdef void gather_row(const Correlation* args, const CellRun* run, const char* source, char* tile) noexcept nogil:
    # Converts one run of a row. Interleaved colours that are mirrored or repeated go one pixel at a time.
    cdef const Numbers* numbers = &args.problem.source
    cdef int64_t step = numbers.step[row_axis(args)]
    cdef int64_t index
    source += run.first * step
    if run.step == 1 or args.colours == 1:
        args.simd.widen_row(tile, source, run.step * step // args.colours, run.count * args.colours, numbers.format)
        return
    for index in range(run.count):
        args.simd.widen_row(tile + index * args.tile_step[row_axis(args)], source + index * run.step * step,
                            step // args.colours, args.colours, numbers.format)


cdef void gather(const Correlation* args, const int64_t* corner, int level, const char* source,
                 char* tile) noexcept nogil:
    # Fills a tile from the source, with its padding, along the axes from `level` inward. `source` points at index 0 of
    # those axes, and `tile` at their first position.
    cdef const CorrelateProblem* problem = args.problem
    cdef int axis = args.order[level]
    cdef int64_t step = problem.source.step[axis]
    cdef int64_t done = 0
    cdef int64_t index
    cdef CellRun run
    while done < args.tile_extent[axis]:
        run = run_along(problem, axis, corner[axis] + done, args.tile_extent[axis] - done)
        if problem.mode == CONVGRAD_PAD_ZEROS and not run.is_inside:
            for index in range(run.count * args.tile_step[axis] // <int64_t>sizeof(double)):
                (<double*>tile)[index] = problem.cval
        elif axis == row_axis(args):
            gather_row(args, &run, source, tile)
        else:
            for index in range(run.count):
                gather(args, corner, level + 1, source + (run.first + index * run.step) * step,
                       tile + index * args.tile_step[axis])
        done, tile = done + run.count, tile + run.count * args.tile_step[axis]


cdef void scatter(const Correlation* args, const int64_t* corner, int level, char* result,
                  const char* sums) noexcept nogil:
    # The reverse: converts those of a tile's sums that lie within the result, and stores them there.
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
