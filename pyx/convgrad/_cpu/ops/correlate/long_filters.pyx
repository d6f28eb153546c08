"""Gives the tiles of a long filter to the convolution's Fourier method, where the result's rounding hides its own.

That runs in float64, and is held to a far smaller error than a float32 result can show. It sums plainly the entries
for which it cannot promise that. float64 results and wide integers would show it, and are always summed plainly.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport FLOAT64, Axis, Geometry, Image
from convgrad._cpu.conv.plan cimport ERROR_BOUNDED
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_image
from convgrad._cpu.kernels.simd cimport NUMBER_FLOAT32, NUMBER_UINT16
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem, is_integer, row_axis
from convgrad._cpu.ops.correlate.tiles cimport cut_tiles
from convgrad._cpu.runtime.integers cimport CACHE_LINE, round_up
from convgrad._cpu.runtime.team cimport scratch_for, work_alone

cdef double TOLERANCE = 2.0 ** -30  # of an entry's own value: a 64th of float32's rounding
cdef double NOISE = 2e-14  # more than its error on any entry, as a share of the tile's peak times the weights' sum

cdef enum:
    MIN_TAPS = 200  # below which the plain sum is as fast
    CELLS_PER_TAP = 128  # in a tile, so that the filter's own transform is a small part of the work
    MIN_CELLS = 1 << 17
    MAX_CELLS = 1 << 20

# Stands at the start of the scratch that a thread has for this.
cdef struct Convolution:
    Schedule schedule
    Team alone


cdef bint hides_errors(const Correlation* args) noexcept nogil:
    cdef const CorrelateProblem* problem = args.problem
    if not is_integer(&problem.result):
        return problem.result.format.type == NUMBER_FLOAT32
    # Signed products would need the sum of their magnitudes, unless the weights are as exact as the transforms.
    return (problem.source.format.type <= NUMBER_UINT16 and abs(problem.cval) <= 1 << 16
            and args.weight_sum <= 1 << 20 and not (args.is_signed and problem.weight_error > 2.0 ** -52))


cdef int find_axes(const Correlation* args, int* axes) noexcept nogil:
    # Finds the convolution's batch, depth, height and width; -1 for none. Returns False if there are too many.
    cdef const CorrelateProblem* problem = args.problem
    cdef int free = 2
    cdef int level, axis
    axes[0] = axes[1] = axes[2] = -1
    axes[3] = row_axis(args)
    for level in range(problem.rank - 2, -1, -1):
        axis = args.order[level]
        if problem.kernel[axis] > 1 and not free:
            return False
        if problem.kernel[axis] > 1:
            axes[free], free = axis, free - 1
        elif axes[0] < 0 and problem.shape[axis] > 1:
            axes[0] = axis
    return True


cdef Image image_of(const int* axes, char* data, const int64_t* lengths, const int64_t* steps) noexcept nogil:
    cdef Image image
    cdef int place, axis
    image.present, image.data, image.kind = True, data, FLOAT64
    for place in range(5):
        axis = -1 if place == 1 else axes[max(place - 1, 0)]
        image.shape[place] = lengths[axis] if axis >= 0 else 1
        image.step[place] = steps[axis] if image.shape[place] > 1 else 0
    return image


cdef void plan_tile(const Correlation* args, Schedule* schedule, Team* team, char* kept, char* local) noexcept nogil:
    # A convolution without padding, from the tile to its sums.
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
        geometry.axis[place - 2] = Axis(y.shape[place] + w.shape[place] - 1, y.shape[place], w.shape[place], 1, 1, 0)
        w.step[place] = sizeof(double) if w.shape[place] > 1 else 0
        for later in range(axes[place - 1] + 1, problem.rank):  # the weights are in C order
            w.step[place] *= problem.kernel[later]
    begin_job(&schedule.job, &geometry, &x, &w, NULL, False, False)
    want_image(&schedule.job, &y, False)
    schedule.job.relative_tolerance = TOLERANCE
    plan_job(schedule, team)


cdef bint plan_long_filter(Correlation* args, const Team* team) noexcept nogil:
    # Cuts the tiles, with no regard to the threads, if the Fourier method is to have them.
    cdef const CorrelateProblem* problem = args.problem
    cdef double window = 1
    cdef Schedule schedule
    cdef int axes[4]
    cdef int axis
    if args.taps < MIN_TAPS or not (hides_errors(args) and find_axes(args, axes)):
        return False
    for axis in range(problem.rank):
        window *= problem.kernel[axis]
        args.extent[axis] = problem.shape[axis] if axis in (axes[0], axes[1], axes[2], axes[3]) else 1
    cut_tiles(args, max(min(CELLS_PER_TAP * window, MAX_CELLS), MIN_CELLS, 4 * window), 1)
    args.planned, args.sums_at, args.filter_at = team[0], 0, 0
    args.planned.size = 1
    plan_tile(args, &schedule, &args.planned, <char*>args, <char*>args)  # a plan reads no operand
    return schedule.image.algorithm.accuracy == ERROR_BOUNDED and schedule.image.cycles < <double>args.vectors * args.taps


cdef size_t long_filter_bytes(const Correlation* args) noexcept nogil:
    return round_up(sizeof(Convolution), CACHE_LINE) + scratch_for(&args.planned, 1)


cdef void filter_by_fourier(const Correlation* args, Team* team, char* local, int thread) noexcept nogil:
    cdef Convolution* convolution = <Convolution*>(local + args.fourier_at)
    memset(local + args.sums_at, 0, args.vectors * args.simd.lanes * sizeof(double))  # for the rows' spare lanes
    convolution.alone = args.planned
    convolution.alone.filter_bytes = 0  # which the plan counts again
    plan_tile(args, &convolution.schedule, &convolution.alone, team.kept, local)
    work_alone(&convolution.alone, team, thread, local + args.fourier_at + round_up(sizeof(Convolution), CACHE_LINE))
    run_job(&convolution.schedule, &convolution.alone, NULL)


cdef double fourier_slack(const Correlation* args, const char* tile, double share) noexcept nogil:
    # How far from a whole number an integer's sum may come out, beyond `share` of itself, and still be that number.
    cdef int unused
    cdef double peak = args.simd.peak_below(tile, round_up(args.cells, 64), INFINITY, &unused)
    return (NOISE + share * args.is_signed) * peak * args.weight_sum
