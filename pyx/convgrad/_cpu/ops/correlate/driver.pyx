"""scipy.ndimage's correlation: float64 sums of the weights that count, in their order, over an array of any type."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_PAD_ZEROS
from convgrad._core.problem cimport FLOAT64, MAX_RANK
from convgrad._cpu.kernels.simd cimport (
    NUMBER_BOOL, NUMBER_UINT8, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64, WRITE, TapSums,
)
from convgrad._cpu.ops.correlate.long_filters cimport (
    filter_by_fourier, fourier_slack, long_filter_bytes, plan_long_filter,
)
from convgrad._cpu.ops.correlate.arguments cimport Correlation, counted_weight, is_integer, row_axis
from convgrad._cpu.ops.correlate.tiles cimport cut_tiles, find_corner, gather, interleave_colours, order_axes, scatter
from convgrad._cpu.runtime.integers cimport carve, ceil_div, round_up
from convgrad._cpu.runtime.processor cimport cache_size, leaves_for
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going, open_team, reserve, run_pieces, threads_for, useful_threads,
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


cdef void survey_weights(Correlation* task) noexcept nogil:
    cdef const CorrelateProblem* problem = task.problem
    cdef double weight
    cdef int64_t index
    task.taps, task.weight_sum = 0, 0
    task.is_signed = (problem.mode == CONVGRAD_PAD_ZEROS and problem.cval < 0) or problem.source.format.type not in (
        NUMBER_BOOL, NUMBER_UINT8, NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64)
    for index in range(weight_count(problem)):
        weight = counted_weight(problem.weights[index])
        task.taps, task.weight_sum = task.taps + (weight != 0), task.weight_sum + abs(weight)
        task.is_signed |= weight < 0


cdef void list_taps(const Correlation* task, char* kept) noexcept nogil:
    cdef const CorrelateProblem* problem = task.problem
    cdef int64_t* offsets = <int64_t*>(kept + task.offsets_at)
    cdef double* weights = <double*>(kept + task.weights_at)
    cdef int64_t tap[MAX_RANK]
    cdef int64_t offset = 0, listed = 0
    cdef int64_t index
    cdef double weight
    cdef int axis
    memset(tap, 0, sizeof(tap))
    for index in range(weight_count(problem)):
        weight = counted_weight(problem.weights[index])
        if task.is_long:
            (<double*>(kept + task.filter_at))[index] = weight
        if weight:
            offsets[listed], weights[listed], listed = offset, weight, listed + 1
        for axis in range(problem.rank - 1, -1, -1):
            tap[axis], offset = tap[axis] + 1, offset + task.tile_step[axis]
            if tap[axis] < problem.kernel[axis]:
                break
            tap[axis], offset = 0, offset - problem.kernel[axis] * task.tile_step[axis]


cdef int64_t* list_places(const Correlation* task, int level, int64_t first, int64_t* places) noexcept nogil:
    # Where each vector of sums reads its first tap. Returns the end of what it has listed.
    cdef int axis = task.order[level]
    cdef int64_t vectors = ceil_div(task.extent[axis], task.leaves.lanes) * task.colours
    cdef int64_t index
    if axis == row_axis(task):
        for index in range(vectors):
            places[index] = first + index * vector_bytes(task.leaves)
        return places + vectors
    for index in range(task.extent[axis]):
        places = list_places(task, level + 1, first + index * task.tile_step[axis], places)
    return places


cdef inline double whole_share(const Correlation* task) noexcept nogil:
    # An integer's sum is taken for a whole number within this share of its products' magnitudes: the rounding of the
    # weights, and then of each product and addition. Exact weights, such as whole ones, need none.
    if not (is_integer(&task.problem.result) and task.problem.weight_error):
        return 0
    return task.problem.weight_error + task.taps * 2.0 ** -53


cdef void sum_plainly(const Correlation* task, Team* team, char* own, int thread) noexcept nogil:
    cdef double share = whole_share(task)
    cdef char* magnitudes = own + task.magnitudes_at
    cdef TapSums sums = TapSums(NULL, own, NULL, 0, team.kept + task.weights_at,
                                <int64_t*>(team.kept + task.offsets_at), task.taps, WRITE, False)
    cdef TapSums sizes
    cdef int64_t batch
    for batch in range(ceil_div(task.vectors, BATCH_VECTORS)):
        if task.taps > POLLED_TAPS and not keep_going(team, thread):
            return
        sums.sums = own + task.sums_at + batch * BATCH_VECTORS * vector_bytes(task.leaves)
        sums.places = <int64_t*>(team.kept + task.places_at) + batch * BATCH_VECTORS
        sums.vectors = min(task.vectors - batch * BATCH_VECTORS, <int64_t>BATCH_VECTORS)
        task.leaves.sum_taps(&sums)
        if share and task.is_signed:
            sizes = sums
            sizes.sums, sizes.takes_magnitudes = magnitudes, True
            task.leaves.sum_taps(&sizes)
        if share:
            task.leaves.snap_to_whole(sums.sums, magnitudes if task.is_signed else sums.sums,
                                      sums.vectors * task.leaves.lanes, share, 0)


cdef void correlate_tile(const void* plan, Team* team, int64_t tile, char* own, int thread) noexcept nogil:
    cdef const Correlation* task = <const Correlation*>plan
    cdef char* sums = own + task.sums_at
    cdef int64_t corner[MAX_RANK]
    find_corner(task, tile, corner)
    gather(task, corner, 0, task.problem.source.data, own)
    memset(own + task.cells * sizeof(double), 0, (round_up(task.cells, 64) - task.cells) * sizeof(double))
    # The convolution does not skip a NaN or Inf under a weight of 0.
    if task.is_long and (task.taps == weight_count(task.problem) or task.leaves.all_finite(own, task.cells)):
        filter_by_fourier(task, team, own, thread)
        if is_integer(&task.problem.result):
            task.leaves.snap_to_whole(sums, sums, task.vectors * task.leaves.lanes, whole_share(task),
                                      fourier_slack(task, own, whole_share(task)))
    else:
        sum_plainly(task, team, own, thread)
    scatter(task, corner, 0, task.problem.result.data, sums)


cdef double plan_correlation(Correlation* task, Team* team) noexcept nogil:
    # Returns an estimate of the cycles.
    cdef const CorrelateProblem* problem = task.problem
    cdef double cycles = <double>(task.taps + CONVERSION_TAPS) / task.leaves.lanes
    cdef int64_t own_bytes = 0
    cdef int axis
    for axis in range(problem.rank):
        cycles *= problem.shape[axis]
    order_axes(task)
    task.is_long = plan_long_filter(task, team)
    cdef int64_t threads = useful_threads(team, cycles)
    if not task.is_long:
        task.extent = problem.shape
        interleave_colours(task)
        cut_tiles(task, max(cache_size(2) // L2_BYTES_PER_CELL, 4 * weight_count(problem)),
                  4 * threads if threads > 1 else 1)
    task.places_at = carve(&team.kept_bytes, task.vectors * sizeof(int64_t))
    task.offsets_at = carve(&team.kept_bytes, task.taps * sizeof(int64_t))
    task.weights_at = carve(&team.kept_bytes, task.taps * sizeof(double))
    task.filter_at = carve(&team.kept_bytes, task.is_long * weight_count(problem) * sizeof(double))
    carve(&own_bytes, round_up(task.cells, 64) * sizeof(double))
    task.sums_at = carve(&own_bytes, task.vectors * vector_bytes(task.leaves))
    task.magnitudes_at = carve(&own_bytes, BATCH_VECTORS * vector_bytes(task.leaves))
    task.fourier_at = carve(&own_bytes, long_filter_bytes(task) if task.is_long else 0)
    team.filter_bytes = weight_count(problem) * sizeof(double)
    reserve(team, 0, own_bytes)
    return cycles


cdef convgrad_status run_correlate(convgrad_context* context, const CorrelateProblem* problem) noexcept nogil:
    cdef Correlation task
    cdef Team team
    task.problem, task.leaves = problem, leaves_for(FLOAT64)
    form_team(&team, context)
    survey_weights(&task)
    cdef double cycles = plan_correlation(&task, &team)
    if not open_team(&team):
        return team.status
    list_taps(&task, team.kept)
    list_places(&task, 0, 0, <int64_t*>(team.kept + task.places_at))
    run_pieces(&team, correlate_tile, &task, task.tiles, 1,
               threads_for(&team, min(task.tiles, useful_threads(&team, cycles))), cycles / task.tiles)
    return close_team(&team)
