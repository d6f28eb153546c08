"""Batch and group normalisation on their own, forward and backward.

The work is cut into slabs of one shape that share no statistics: a batch norm is one, and a group norm has one or
more for each image. Where there are enough, each thread takes whole slabs, which then stay in its cache between their
two passes. Otherwise the team shares each slab in turn. The bits are the same either way.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport FLOAT64, NORM_TRAIN, Image, NormInput, Vector
from convgrad._cpu.elementwise.measure cimport plan_measure, run_measure
from convgrad._cpu.elementwise.normalize cimport Normalize, has_planes, plan_normalize, run_normalize, set_coefficients
from convgrad._cpu.elementwise.normalize_grad cimport (
    NormalizeGrad, plan_dx, plan_normalize_grad, run_normalize_grad, write_dx,
)
from convgrad._cpu.elementwise.sweep cimport TASK_ELEMENTS
from convgrad._cpu.kernels.simd cimport Mode
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, clamp, range_start, round_up
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, form_team, keep_going, open_team, reserve, run_tasks, scratch_for, threads_for, work_alone,
)
from convgrad._cpu.tensor.strided cimport itemsize_of, write_value

cdef enum:
    SLAB_ELEMENTS = 16384  # enough to pay for planning one
    PARTIAL_SUMS = 1 << 19

# A task is one chunk of the channels over one cut of the images.
cdef struct Slabs:
    const NormProblem* problem
    bint backward
    int64_t images, splits, chunk, chunks, pixels
    Mode mode
    Team planned  # has the scratch that one slab needs
    double* sums  # of a group norm going backward: [cut][dscale, dbias][channel]

# One slab at work. It stands in scratch, since stacks may be tiny.
cdef struct Slab:
    NormProblem problem
    Team alone
    Normalize forward
    NormalizeGrad backward


cdef int64_t choose_chunk(const NormProblem* problem, int64_t pixels) noexcept nogil:
    # Planes can be cut between groups, wherever that is also between bytes of the mask.
    cdef int64_t channels = problem.y.shape[1]
    cdef int64_t chunk = problem.group_size
    if not (problem.per_image and has_planes(problem)):
        return channels
    while chunk < channels and (channels % chunk or chunk * pixels < SLAB_ELEMENTS or chunk * pixels % 8):
        chunk += problem.group_size
    return chunk


cdef inline void narrow_image(Image* image, int64_t index, int64_t channel, int64_t channels) noexcept nogil:
    if image.present and image.data:
        image.data += index * image.step[0] + channel * image.step[1]
    image.shape[0], image.shape[1] = 1, channels


cdef inline void skip_values(Vector* vector, int64_t count) noexcept nogil:
    if vector.present:
        vector.data += count * vector.step


cdef void cut_slab(const Slabs* slabs, NormProblem* part, int64_t image, int64_t channel) noexcept nogil:
    cdef int64_t channels = slabs.problem.y.shape[1]
    cdef NormInput* input = &part.input[0]
    part[0] = slabs.problem[0]
    if not part.per_image:
        return
    narrow_image(&input.x, image, channel, slabs.chunk)
    narrow_image(&input.dx, image, channel, slabs.chunk)
    narrow_image(&part.y, image, channel, slabs.chunk)
    narrow_image(&part.z, image, channel, slabs.chunk)
    narrow_image(&part.dz, image, channel, slabs.chunk)
    skip_values(&input.scale, channel)
    skip_values(&input.bias, channel)
    skip_values(&input.mean, (image * channels + channel) // part.group_size)
    skip_values(&input.invstd, (image * channels + channel) // part.group_size)
    if part.mask:
        part.mask += image * ceil_div(channels * slabs.pixels, 8) + channel * slabs.pixels // 8


cdef void plan_slab(const Slabs* slabs, Slab* slab, Team* team) noexcept nogil:
    if slabs.backward:
        plan_normalize_grad(&slab.backward, &slab.problem, NULL, team)
        plan_dx(&slab.backward, slabs.mode)
    else:
        slab.forward.problem = &slab.problem
        plan_normalize(&slab.forward, team)
        plan_measure(&slab.forward, team)
        team.kept_bytes = 3 * slabs.chunk * slab.forward.sweep.simd.real_bytes
        slab.forward.mode = slabs.mode


cdef void run_forward(Normalize* norm, Team* team) noexcept nogil:
    cdef bint is_empty = norm.sweep.outer == 0
    cdef int which
    for which in range(3):
        norm.coefficients[0][which] = team.kept + which * norm.sweep.channels * norm.sweep.simd.real_bytes
    norm.moments[0] = run_measure(norm, team) if norm.problem.mode == NORM_TRAIN and not is_empty else NULL
    set_coefficients(norm, 0)
    run_normalize(norm, team)


cdef void run_slabs(const Slabs* slabs, int64_t task, Slab* slab, Team* team) noexcept nogil:
    cdef int64_t channels = slabs.problem.y.shape[1]
    cdef int64_t split = task // slabs.chunks
    cdef int64_t channel = task % slabs.chunks * slabs.chunk
    cdef NormInput* input = &slab.problem.input[0]
    cdef Team replanned = slabs.planned
    cdef int64_t image
    for image in range(range_start(slabs.images, slabs.splits, split), range_start(slabs.images, slabs.splits, split + 1)):
        if not keep_going(team, 0):
            return
        cut_slab(slabs, &slab.problem, image, channel)
        plan_slab(slabs, slab, &replanned)
        if not slabs.backward:
            run_forward(&slab.forward, team)
            continue
        if slabs.sums:
            slab.backward.adds_to_parameters = True
            input.dscale = Vector(True, <char*>(slabs.sums + 2 * split * channels + channel), FLOAT64, sizeof(double))
            input.dbias = input.dscale
            skip_values(&input.dbias, channels)
        run_normalize_grad(&slab.backward, team)
        if input.dx.present:
            write_dx(&slab.backward, team)


cdef void run_slabs_alone(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef Slab* slab = <Slab*>local
    slab.alone = (<const Slabs*>args).planned
    work_alone(&slab.alone, team, thread, local + round_up(sizeof(Slab), CACHE_LINE))
    run_slabs(<const Slabs*>args, task, slab, &slab.alone)


cdef void write_sums(const Slabs* slabs, const Vector* gradient, int which) noexcept nogil:
    cdef int64_t channels = slabs.problem.y.shape[1]
    cdef int64_t channel, split
    cdef double total
    for channel in range(channels if gradient.present else 0):
        total = 0
        for split in range(slabs.splits):
            total += slabs.sums[(2 * split + which) * channels + channel]
        write_value(gradient, channel, total, slabs.problem.accumulate)


cdef void plan_slabs(Slabs* slabs, const NormProblem* problem, bint backward) noexcept nogil:
    cdef const int64_t* shape = problem.y.shape
    slabs.problem, slabs.backward, slabs.sums = problem, backward, NULL
    slabs.pixels = shape[2] * shape[3] * shape[4]
    slabs.images = shape[0] if problem.per_image else 1
    slabs.chunk = choose_chunk(problem, slabs.pixels)
    slabs.chunks = shape[1] // slabs.chunk
    slabs.splits = clamp(slabs.images, 1, clamp(PARTIAL_SUMS // shape[1], 1, 256))
    slabs.mode = write_mode(<double>shape[0] * shape[1] * slabs.pixels * itemsize_of(problem.y.kind),
                            problem.accumulate)


cdef convgrad_status run_norm(convgrad_context* context, const NormProblem* problem, bint backward) noexcept nogil:
    cdef const NormInput* input = &problem.input[0]
    cdef Slabs slabs
    cdef Slab slab
    cdef Team team
    plan_slabs(&slabs, problem, backward)
    form_team(&team, context)
    slabs.planned = team
    cut_slab(&slabs, &slab.problem, 0, 0)
    plan_slab(&slabs, &slab, &slabs.planned)
    cdef int64_t tasks = slabs.splits * slabs.chunks
    cdef int64_t elements = problem.y.shape[0] * problem.y.shape[1] * slabs.pixels
    cdef bint shares_slabs = tasks == 1 or (
        tasks < 4 * team.size and tasks % team.size and slabs.chunk * slabs.pixels >= 4 * TASK_ELEMENTS)
    if shares_slabs:
        team = slabs.planned
    else:
        reserve(&team, 0, round_up(sizeof(Slab), CACHE_LINE) + scratch_for(&slabs.planned, 1))
    cdef bint merges = problem.per_image and (input.dscale.present or input.dbias.present)
    cdef int64_t sums_at = round_up(team.kept_bytes, CACHE_LINE)
    team.kept_bytes = sums_at + (2 * slabs.splits * problem.y.shape[1] * sizeof(double) if merges else 0)
    if not open_team(&team):
        return team.status

    if merges:
        slabs.sums = <double*>memset(team.kept + sums_at, 0, team.kept_bytes - sums_at)
    cdef int64_t task
    if shares_slabs:
        for task in range(tasks):
            run_slabs(&slabs, task, &slab, &team)
    else:
        run_tasks(&team, run_slabs_alone, &slabs, tasks, 1,
                   threads_for(&team, min(tasks, elements // (TASK_ELEMENTS // 2))), 8.0 * elements / tasks)
    if merges:
        write_sums(&slabs, &input.dscale, 0)
        write_sums(&slabs, &input.dbias, 1)
    return close_team(&team)
