"""scipy.ndimage's correlation: float64 sums of the weights that count, in their order, over an array of any type."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport FLOAT64, MAX_RANK
from convgrad._cpu.kernels.simd cimport (
    NUMBER_BOOL, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64, NUMBER_UINT8, WRITE, TapSums,
)
from convgrad._cpu.ops.correlate.arguments cimport Correlation, counted_weight, is_integer, row_axis
from convgrad._cpu.ops.correlate.long_filters cimport (
    filter_by_fourier, fourier_slack, long_filter_bytes, plan_long_filter,
)
from convgrad._cpu.ops.correlate.tiles cimport cut_tiles, find_corner, gather, interleave_colours, order_axes, scatter
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div, round_up
from convgrad._cpu.runtime.processor cimport cache_size, simd_for
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going, open_team, reserve, run_tasks, threads_for, useful_threads,
)
from convgrad._cpu.tensor.strided cimport vector_bytes

cdef enum:
    BATCH_VECTORS = 256  # of sums, which stay in L1 until they have been rounded
    POLLED_TAPS = 1024  # beyond which a whole tile would keep Ctrl-C waiting
    CONVERSION_TAPS = 8  # that take as long as converting a vector there and back
    L2_BYTES_PER_CELL = 32  # a cell of the tile, its sum, and as much again for the arrays


cdef int64_t weight_count(const CorrelateProblem* problem) noexcept nogil:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(problem.rank):
        count *= problem.kernel[axis]
    return count


cdef void survey_weights(Correlation* args) noexcept nogil:
    cdef const CorrelateProblem* problem = args.problem
    cdef double weight
    cdef int64_t index
    args.taps, args.weight_sum = 0, 0
    args.is_signed = (problem.mode == CONVGRAD_PAD_ZEROS and problem.cval < 0) or problem.source.format.type not in (
        NUMBER_BOOL, NUMBER_UINT8, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64)
    for index in range(weight_count(problem)):
        weight = counted_weight(problem.weights[index])
        args.taps, args.weight_sum = args.taps + (weight != 0), args.weight_sum + abs(weight)
        args.is_signed |= weight < 0


cdef void list_taps(const Correlation* args, char* kept) noexcept nogil:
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
        if args.is_long:
            (<double*>(kept + args.filter_at))[index] = weight
        if weight:
            offsets[listed], weights[listed], listed = offset, weight, listed + 1
        for axis in range(problem.rank - 1, -1, -1):
            tap[axis], offset = tap[axis] + 1, offset + args.tile_step[axis]
            if tap[axis] < problem.kernel[axis]:
                break
            tap[axis], offset = 0, offset - problem.kernel[axis] * args.tile_step[axis]


cdef int64_t* list_places(const Correlation* args, int level, int64_t first, int64_t* places) noexcept nogil:
    # Where each vector of sums reads its first tap. Returns the end of what it has listed.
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


cdef inline double whole_share(const Correlation* args) noexcept nogil:
    # An integer's sum is taken for a whole number within this share of its products' magnitudes: the rounding of the
    # weights, and then of each product and addition. Exact weights, such as whole ones, need none.
    if not (is_integer(&args.problem.result) and args.problem.weight_error):
        return 0
    return args.problem.weight_error + args.taps * 2.0 ** -53


cdef void sum_plainly(const Correlation* args, Team* team, char* local, int thread) noexcept nogil:
    cdef double share = whole_share(args)
    cdef char* magnitudes = local + args.magnitudes_at
    cdef TapSums sums = TapSums(NULL, local, NULL, 0, team.kept + args.weights_at,
                                <int64_t*>(team.kept + args.offsets_at), args.taps, WRITE, False)
    cdef TapSums sizes
    cdef int64_t batch
    for batch in range(ceil_div(args.vectors, BATCH_VECTORS)):
        if args.taps > POLLED_TAPS and not keep_going(team, thread):
            return
        sums.sums = local + args.sums_at + batch * BATCH_VECTORS * vector_bytes(args.simd)
        sums.places = <int64_t*>(team.kept + args.places_at) + batch * BATCH_VECTORS
        sums.vectors = min(args.vectors - batch * BATCH_VECTORS, <int64_t>BATCH_VECTORS)
        args.simd.sum_taps(&sums)
        if share and args.is_signed:
            sizes = sums
            sizes.sums, sizes.takes_magnitudes = magnitudes, True
            args.simd.sum_taps(&sizes)
        if share:
            args.simd.snap_to_whole(sums.sums, magnitudes if args.is_signed else sums.sums,
                                      sums.vectors * args.simd.lanes, share, 0)


cdef void correlate_tile(const void* plan, Team* team, int64_t tile, char* local, int thread) noexcept nogil:
    cdef const Correlation* args = <const Correlation*>plan
    cdef char* sums = local + args.sums_at
    cdef int64_t corner[MAX_RANK]
    find_corner(args, tile, corner)
    gather(args, corner, 0, args.problem.source.data, local)
    memset(local + args.cells * sizeof(double), 0, (round_up(args.cells, 64) - args.cells) * sizeof(double))
    # The convolution does not skip a NaN or Inf under a weight of 0.
    if args.is_long and (args.taps == weight_count(args.problem) or args.simd.all_finite(local, args.cells)):
        filter_by_fourier(args, team, local, thread)
        if is_integer(&args.problem.result):
            args.simd.snap_to_whole(sums, sums, args.vectors * args.simd.lanes, whole_share(args),
                                      fourier_slack(args, local, whole_share(args)))
    else:
        sum_plainly(args, team, local, thread)
    scatter(args, corner, 0, args.problem.result.data, sums)


cdef double plan_correlation(Correlation* args, Team* team) noexcept nogil:
    # Returns an estimate of the cycles.
    cdef const CorrelateProblem* problem = args.problem
    cdef double cycles = <double>(args.taps + CONVERSION_TAPS) / args.simd.lanes
    cdef int64_t local_bytes = 0
    cdef int axis
    for axis in range(problem.rank):
        cycles *= problem.shape[axis]
    order_axes(args)
    args.is_long = plan_long_filter(args, team)
    cdef int64_t threads = useful_threads(team, cycles)
    if not args.is_long:
        args.extent = problem.shape
        interleave_colours(args)
        cut_tiles(args, max(cache_size(2) // L2_BYTES_PER_CELL, 4 * weight_count(problem)),
                  4 * threads if threads > 1 else 1)
    args.places_at = add_buffer(&team.kept_bytes, args.vectors * sizeof(int64_t))
    args.offsets_at = add_buffer(&team.kept_bytes, args.taps * sizeof(int64_t))
    args.weights_at = add_buffer(&team.kept_bytes, args.taps * sizeof(double))
    args.filter_at = add_buffer(&team.kept_bytes, args.is_long * weight_count(problem) * sizeof(double))
    add_buffer(&local_bytes, round_up(args.cells, 64) * sizeof(double))
    args.sums_at = add_buffer(&local_bytes, args.vectors * vector_bytes(args.simd))
    args.magnitudes_at = add_buffer(&local_bytes, BATCH_VECTORS * vector_bytes(args.simd))
    args.fourier_at = add_buffer(&local_bytes, long_filter_bytes(args) if args.is_long else 0)
    team.filter_bytes = weight_count(problem) * sizeof(double)
    reserve(team, 0, local_bytes)
    return cycles


cdef convgrad_status run_correlate(convgrad_context* context, const CorrelateProblem* problem) noexcept nogil:
    cdef Correlation args
    cdef Team team
    args.problem, args.simd = problem, simd_for(FLOAT64)
    form_team(&team, context)
    survey_weights(&args)
    cdef double cycles = plan_correlation(&args, &team)
    if not open_team(&team):
        return team.status
    list_taps(&args, team.kept)
    list_places(&args, 0, 0, <int64_t*>(team.kept + args.places_at))
    run_tasks(&team, correlate_tile, &args, args.tiles, 1,
               threads_for(&team, min(args.tiles, useful_threads(&team, cycles))), cycles / args.tiles)
    return close_team(&team)
