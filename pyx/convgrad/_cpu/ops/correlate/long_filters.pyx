"""Gives the tiles of a long filter to the convolution's Fourier method, where the result's rounding hides its error.

That method runs in float64, and is held to a far smaller error than a float32 result can show. It sums directly the
entries for which it cannot promise that. float64 results and wide integers would show the error, and never come here.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_ALGORITHM_AUTO
from convgrad._core.problem cimport FLOAT64, Axis, Geometry, Image
from convgrad._cpu.conv.job cimport ERROR_BOUNDED
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_image
from convgrad._cpu.kernels.simd cimport NUMBER_FLOAT32, NUMBER_UINT16
from convgrad._cpu.ops.correlate.arguments cimport (
    MIN_CELLS_PER_WEIGHT, CorrelateProblem, is_integer, padded_cells, row_axis,
)
from convgrad._cpu.ops.correlate.tiles cimport divide_tiles
from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
from convgrad._cpu.runtime.team cimport open_subteam, scratch_for

cdef double TOLERANCE = 2.0 ** -30  # the relative error that an entry may have: a 64th of float32's rounding
# More than the method's error on any entry, as a share of the tile's largest magnitude times `weight_sum`.
cdef double NOISE = 2e-14

cdef enum:
    MIN_TAPS = 200  # below which the direct sum is as fast
    CELLS_PER_TAP = 128  # in a tile, so that the filter's own transform is a small part of the work
    MIN_CELLS = 1 << 17  # the bounds on a tile's size that follows from that
    MAX_CELLS = 1 << 20

    # For an integer result. Within these, the error is at most NOISE * 2 ** 36, or about 0.001, which is far below 1.
    MAX_INTEGER_CELL = 1 << 16
    MAX_INTEGER_WEIGHT_SUM = 1 << 20

# Stands at `fourier_at` in a thread's scratch, and is followed by the scratch of `alone`.
cdef struct Convolution:
    Schedule schedule
    Team alone  # the team of one that runs it


cdef bint result_hides_error(const Correlation* args) noexcept nogil:
    cdef const CorrelateProblem* problem = args.problem
    if not is_integer(&problem.result):
        return problem.result.format.type == NUMBER_FLOAT32
    cdef bint has_small_cells = problem.source.format.type <= NUMBER_UINT16 and abs(problem.cval) <= MAX_INTEGER_CELL
    # To snap a sum of signed products takes the sum of their magnitudes, unless the weights are as exact as the FFT.
    cdef bint needs_magnitudes = args.is_signed and problem.weight_error > DBL_EPSILON
    return has_small_cells and args.weight_sum <= MAX_INTEGER_WEIGHT_SUM and not needs_magnitudes


cdef bint find_axes(const Correlation* args, int* axes) noexcept nogil:
    # Sets axes[0..3] to the array's axes that become the convolution's batch, depth, height and width, or to -1 for
    # none. The batch is an axis that is not filtered. Returns False if the filtered axes are too many.
    cdef const CorrelateProblem* problem = args.problem
    cdef int next_spatial = 2  # the height, then the depth, and then none is left
    cdef int level, axis
    axes[0] = axes[1] = axes[2] = -1
    axes[3] = row_axis(args)
    for level in range(problem.rank - 2, -1, -1):
        axis = args.order[level]
        if problem.kernel[axis] > 1 and not next_spatial:
            return False
        if problem.kernel[axis] > 1:
            axes[next_spatial], next_spatial = axis, next_spatial - 1
        elif axes[0] < 0 and problem.shape[axis] > 1:
            axes[0] = axis
    return True


cdef Image image_of(const int* axes, char* data, const int64_t* lengths, const int64_t* steps) noexcept nogil:
    # Views an array as an Image of one channel. An Image has the axes of find_axes, with the channel in place 1.
    cdef Image image
    cdef int place, axis
    image.present, image.data, image.kind = True, data, FLOAT64
    for place in range(5):
        axis = -1 if place == 1 else axes[max(place - 1, 0)]
        image.shape[place] = lengths[axis] if axis >= 0 else 1
        image.step[place] = steps[axis] if image.shape[place] > 1 else 0
    return image


cdef void plan_tile(const Correlation* args, Schedule* schedule, Team* team, char* kept, char* local) noexcept nogil:
    # Plans a convolution without padding, from the tile at `local` to its sums.
    cdef const CorrelateProblem* problem = args.problem
    cdef Geometry geometry
    cdef int axes[4]
    cdef int place, later
    find_axes(args, axes)
    cdef Image x = image_of(axes, local, args.tile_extent, args.tile_step)
    cdef Image y = image_of(axes, local + args.sums_at, args.extent, args.sums_step)
    cdef Image w = image_of(axes, kept + args.filter_at, problem.kernel, args.tile_step)
    memset(&geometry, 0, sizeof(geometry))
    geometry.batch, geometry.groups, geometry.in_channels, geometry.out_channels = y.shape[0], 1, 1, 1
    for place in range(2, 5):
        geometry.axis[place - 2] = Axis(input=y.shape[place] + w.shape[place] - 1, output=y.shape[place],
                                        kernel=w.shape[place], stride=1, dilation=1, before=0)
        w.step[place] = sizeof(double) if w.shape[place] > 1 else 0
        for later in range(axes[place - 1] + 1, problem.rank):  # the weights are in C order
            w.step[place] *= problem.kernel[later]
    begin_job(&schedule.job, &geometry, &x, &w, NULL, False, CONVGRAD_ALGORITHM_AUTO)
    want_image(&schedule.job, &y, False)
    schedule.job.relative_tolerance = TOLERANCE
    plan_job(schedule, team)


cdef bint plan_long_filter(Correlation* args, const Team* team) noexcept nogil:
    # Returns whether the Fourier method is to have the tiles. If so it has sized them, with no regard to the threads,
    # since the bits depend on their size.
    cdef const CorrelateProblem* problem = args.problem
    cdef double window = 1
    cdef Schedule schedule
    cdef int axes[4]
    cdef int axis
    if args.taps < MIN_TAPS or not (result_hides_error(args) and find_axes(args, axes)):
        return False
    for axis in range(problem.rank):
        window *= problem.kernel[axis]
        args.extent[axis] = problem.shape[axis] if axis in (axes[0], axes[1], axes[2], axes[3]) else 1
    divide_tiles(args, max(min(CELLS_PER_TAP * window, MAX_CELLS), MIN_CELLS, MIN_CELLS_PER_WEIGHT * window), 1)
    args.fourier_team, args.sums_at, args.filter_at = team[0], 0, 0
    args.fourier_team.size = 1
    plan_tile(args, &schedule, &args.fourier_team, <char*>args, <char*>args)  # a plan reads no operand
    cdef double direct_cycles = <double>args.vectors * args.taps
    return schedule.image.algorithm.accuracy == ERROR_BOUNDED and schedule.image.cycles < direct_cycles


cdef size_t long_filter_bytes(const Correlation* args) noexcept nogil:
    # What filter_by_fourier needs of a thread's scratch.
    return round_up(sizeof(Convolution), CACHE_LINE) + scratch_for(&args.fourier_team, 1)


cdef void filter_by_fourier(const Correlation* args, Team* team, char* local, int thread) noexcept nogil:
    # Makes the sums of the tile in `local`, on this thread alone.
    cdef Convolution* convolution = <Convolution*>(local + args.fourier_at)
    memset(local + args.sums_at, 0, args.vectors * args.simd.lanes * sizeof(double))  # for the rows' spare lanes
    convolution.alone = args.fourier_team
    convolution.alone.filter_bytes = 0  # which the plan counts again
    plan_tile(args, &convolution.schedule, &convolution.alone, team.kept, local)
    open_subteam(&convolution.alone, team, thread, local + args.fourier_at + round_up(sizeof(Convolution), CACHE_LINE))
    run_job(&convolution.schedule, &convolution.alone, NULL)


cdef double fourier_snap_tolerance(const Correlation* args, const char* tile, double relative) noexcept nogil:
    # How far from a whole number a sum may come out, beyond `relative` times itself, and still be snapped to it.
    cdef int unused
    cdef double peak = args.simd.peak_below(tile, padded_cells(args), INFINITY, &unused)
    return (NOISE + relative * args.is_signed) * peak * args.weight_sum
