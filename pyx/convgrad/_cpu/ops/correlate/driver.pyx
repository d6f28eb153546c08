"""scipy.ndimage's correlation, over an array of any type and rank; arguments.pxd has the formula.

Each task converts a tile to float64, sums it, and converts the sums to the result's type. As in SciPy, the terms are
added in the weights' C order, and a weight of 0 is skipped. long_filters.pyx may take over the sums of a long filter.
"""

from libc.float cimport DBL_EPSILON
from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport FLOAT64, MAX_RANK
from convgrad._cpu.kernels.simd cimport (
    NUMBER_BOOL, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64, NUMBER_UINT8, WRITE, TapSums,
)
from convgrad._cpu.ops.correlate.arguments cimport (
    MIN_CELLS_PER_WEIGHT, Correlation, counted_weight, is_integer, padded_cells, row_axis,
)
from convgrad._cpu.ops.correlate.long_filters cimport (
    filter_by_fourier, fourier_snap_tolerance, long_filter_bytes, plan_long_filter,
)
from convgrad._cpu.ops.correlate.tiles cimport (
    divide_tiles, find_corner, gather, interleave_colours, order_axes, scatter,
)
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size, simd_for
from convgrad._cpu.runtime.team cimport (
    Team, close_team, init_team, keep_going, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.strided cimport vector_bytes

cdef enum:
    BATCH_VECTORS = 256  # of sums that are made at a time, so that they stay in L1 until they have been snapped
    POLLED_TAPS = 1024  # with more, a whole tile would keep Ctrl-C waiting, so each batch polls
    CONVERSION_TAPS = 8  # converting a vector to float64 and back takes about as long as this many taps
    L2_BYTES_PER_CELL = 32  # a cell of the tile, its sum, and as much again for the source and the result
    MIN_TILES_PER_THREAD = 4  # so that the threads finish close together


cdef int64_t weight_count(const CorrelateProblem* problem) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(problem.rank):
        count *= problem.kernel[axis]
    return count


cdef void survey_weights(Correlation* args) noexcept nogil:
    # Sets `taps`, `weight_sum` and `is_signed`.
    cdef const CorrelateProblem* problem = args.problem
    cdef double weight
    cdef int64_t index
    args.taps, args.weight_sum = 0, 0
    cdef bint is_unsigned_type = problem.source.format.type in (
        NUMBER_BOOL, NUMBER_UINT8, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64)
    args.is_signed = not is_unsigned_type or (problem.mode == CONVGRAD_PAD_ZEROS and problem.cval < 0)
    for index in range(weight_count(problem)):
        weight = counted_weight(problem.weights[index])
        args.taps, args.weight_sum = args.taps + (weight != 0), args.weight_sum + abs(weight)
        args.is_signed |= weight < 0


cdef void list_taps(const Correlation* args, char* kept) noexcept nogil:
    # Fills the tables of the weights that count, and of their byte offsets in a tile. `tap` is the index of the current
    # weight along each axis, and advances like an odometer.
    cdef const CorrelateProblem* problem = args.problem
    cdef int64_t* offsets = <int64_t*>(kept + args.offsets_at)
    cdef double* weights = <double*>(kept + args.weights_at)
    cdef int64_t tap[MAX_RANK]
    cdef int64_t offset = 0, listed = 0
    cdef int64_t index
    cdef double weight
    cdef int axis
    memset(tap, 0, sizeof(tap))
    for index in range(weight_count(problem)):
        weight = counted_weight(problem.weights[index])
        if args.uses_fourier:
            (<double*>(kept + args.filter_at))[index] = weight
        if weight:
            offsets[listed], weights[listed], listed = offset, weight, listed + 1
        for axis in range(problem.rank - 1, -1, -1):
            tap[axis], offset = tap[axis] + 1, offset + args.tile_step[axis]
            if tap[axis] < problem.kernel[axis]:
                break
            tap[axis], offset = 0, offset - problem.kernel[axis] * args.tile_step[axis]


cdef int64_t* list_places(const Correlation* args, int level, int64_t first, int64_t* places) noexcept nogil:
    # Lists, for each vector of sums, the byte offset in the tile of what its first tap reads. It covers the axes from
    # `level` inward, which start at the offset `first`, and returns the end of what it has listed.
    cdef int axis = args.order[level]
    cdef int64_t vectors = ceil_div(args.extent[axis], args.simd.lanes) * args.colours
    cdef int64_t index
    if axis == row_axis(args):
        for index in range(vectors):
            places[index] = first + index * vector_bytes(args.simd)
        return places + vectors
    for index in range(args.extent[axis]):
        places = list_places(args, level + 1, first + index * args.tile_step[axis], places)
    return places


cdef inline double snap_tolerance(const Correlation* args) noexcept nogil:
    # Converting to an integer truncates, so a sum that rounding has left just short of a whole number would lose 1.
    # A sum is snapped to a whole number within this share of its products' magnitudes: the error of the weights, and of
    # a rounding for each tap. Exact weights, such as whole ones, need no snapping, and get 0.
    if not (is_integer(&args.problem.result) and args.problem.weight_error):
        return 0
    return args.problem.weight_error + args.taps * (DBL_EPSILON / 2)


cdef void sum_directly(const Correlation* args, Team* team, char* local, int thread) noexcept nogil:
    # Makes the sums of the tile in `local`. Where no product is negative, a sum is its own products' magnitude.
    cdef double tolerance = snap_tolerance(args)
    cdef char* magnitudes = local + args.magnitudes_at
    cdef TapSums sums = TapSums(sums=NULL, cells=local, places=NULL, vectors=0, weights=team.kept + args.weights_at,
                                offsets=<int64_t*>(team.kept + args.offsets_at), taps=args.taps, mode=WRITE,
                                takes_magnitudes=False)
    cdef TapSums magnitude_sums
    cdef int64_t batch
    for batch in range(ceil_div(args.vectors, BATCH_VECTORS)):
        if args.taps > POLLED_TAPS and not keep_going(team, thread):
            return
        sums.sums = local + args.sums_at + batch * BATCH_VECTORS * vector_bytes(args.simd)
        sums.places = <int64_t*>(team.kept + args.places_at) + batch * BATCH_VECTORS
        sums.vectors = min(args.vectors - batch * BATCH_VECTORS, <int64_t>BATCH_VECTORS)
        args.simd.sum_taps(&sums)
        if tolerance and args.is_signed:
            magnitude_sums = sums
            magnitude_sums.sums, magnitude_sums.takes_magnitudes = magnitudes, True
            args.simd.sum_taps(&magnitude_sums)
        if tolerance:
            args.simd.snap_to_whole(sums.sums, magnitudes if args.is_signed else sums.sums,
                                    sums.vectors * args.simd.lanes, tolerance, 0)


cdef void correlate_tile(const void* plan, Team* team, int64_t tile, char* local, int thread) noexcept nogil:
    cdef const Correlation* args = <const Correlation*>plan
    cdef char* sums = local + args.sums_at
    cdef int64_t corner[MAX_RANK]
    find_corner(args, tile, corner)
    gather(args, corner, 0, args.problem.source.data, local)
    memset(local + args.cells * sizeof(double), 0, (padded_cells(args) - args.cells) * sizeof(double))
    # The Fourier method would not skip a NaN or Inf under a weight of 0.
    if args.uses_fourier and (args.taps == weight_count(args.problem) or args.simd.all_finite(local, args.cells)):
        filter_by_fourier(args, team, local, thread)
        if is_integer(&args.problem.result):
            args.simd.snap_to_whole(sums, sums, args.vectors * args.simd.lanes, snap_tolerance(args),
                                    fourier_snap_tolerance(args, local, snap_tolerance(args)))
    else:
        sum_directly(args, team, local, thread)
    scatter(args, corner, 0, args.problem.result.data, sums)


cdef double plan_correlation(Correlation* args, Team* team) noexcept nogil:
    # Chooses the method and the tiles, and reserves their scratch. Returns an estimate of the direct sum's cycles.
    cdef const CorrelateProblem* problem = args.problem
    cdef double cycles = <double>(args.taps + CONVERSION_TAPS) / args.simd.lanes
    cdef int64_t local_bytes = 0
    cdef int axis
    for axis in range(problem.rank):
        cycles *= problem.shape[axis]
    order_axes(args)
    args.uses_fourier = plan_long_filter(args, team)
    cdef int64_t threads = useful_threads(team, cycles)
    if not args.uses_fourier:
        args.extent = problem.shape
        interleave_colours(args)
        divide_tiles(args, max(cache_size(2) // L2_BYTES_PER_CELL, MIN_CELLS_PER_WEIGHT * weight_count(problem)),
                     MIN_TILES_PER_THREAD * threads if threads > 1 else 1)

    args.places_at = add_buffer(&team.kept_bytes, args.vectors * sizeof(int64_t))
    args.offsets_at = add_buffer(&team.kept_bytes, args.taps * sizeof(int64_t))
    args.weights_at = add_buffer(&team.kept_bytes, args.taps * sizeof(double))
    args.filter_at = add_buffer(&team.kept_bytes, args.uses_fourier * weight_count(problem) * sizeof(double))
    add_buffer(&local_bytes, padded_cells(args) * sizeof(double))
    args.sums_at = add_buffer(&local_bytes, args.vectors * vector_bytes(args.simd))
    args.magnitudes_at = add_buffer(&local_bytes, BATCH_VECTORS * vector_bytes(args.simd))
    args.fourier_at = add_buffer(&local_bytes, long_filter_bytes(args) if args.uses_fourier else 0)
    team.filter_bytes = weight_count(problem) * sizeof(double)
    reserve(team, 0, local_bytes)
    return cycles


cdef convgrad_status run_correlate(convgrad_context* context, const CorrelateProblem* problem) noexcept nogil:
    require(1 <= problem.rank <= MAX_RANK)
    cdef Correlation args
    cdef Team team
    args.problem, args.simd = problem, simd_for(FLOAT64)
    init_team(&team, context)
    survey_weights(&args)
    cdef double cycles = plan_correlation(&args, &team)
    if not open_team(&team):
        return team.status
    list_taps(&args, team.kept)
    list_places(&args, 0, 0, <int64_t*>(team.kept + args.places_at))
    run_tasks(&team, correlate_tile, &args, args.tiles, 1, threads_for(&team, args.tiles, cycles), cycles / args.tiles)
    return close_team(&team)
