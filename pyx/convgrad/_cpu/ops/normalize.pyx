"""Batch and group normalisation on their own, forward and backward. elementwise/ has the passes.

Either direction reads its input twice: for the statistics or the sums, and then for the result. So the work is divided
into subproblems of one shape that share no statistics, and can stay in the cache in between. A batch norm is a single
one. A group norm has one for each image, or for each chunk of whole groups in it:

                     chunk 0       chunk 1
                  +-------------+-------------+
    split 0       | image 0     | image 0     |      Each entry is a subproblem.
                  | image 1     | image 1     |      Each box is a task: one chunk, over one split of the images.
                  +-------------+-------------+
    split 1       | image 2     | image 2     |
                  | image 3     | image 3     |
                  +-------------+-------------+

Where there are enough tasks, each thread takes whole ones and works on them alone. Otherwise the team shares each
subproblem in turn. The bits are the same either way.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport FLOAT64, NORM_TRAIN, Image, NormInput, Vector
from convgrad._cpu.elementwise.measure cimport plan_measure, run_measure
from convgrad._cpu.elementwise.normalize cimport (
    Normalize, plan_normalize, run_normalize, set_coefficients, walks_by_planes,
)
from convgrad._cpu.elementwise.normalize_grad cimport (
    NormalizeGrad, plan_dx, plan_normalize_grad, run_normalize_grad, write_dx,
)
from convgrad._cpu.elementwise.sweep cimport CYCLES_PER_ELEMENT, MAX_PARTIAL_SUMS, TASK_ELEMENTS, USUAL_MAX_SPLITS
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS, Mode
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div, clamp, range_start, round_up
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    Team, close_team, init_team, keep_going, open_subteam, open_team, reserve, run_tasks, scratch_for, threads_for,
)
from convgrad._cpu.tensor.strided cimport itemsize_of, write_value

cdef enum:
    MIN_SUBPROBLEM_ELEMENTS = 16384  # enough to pay for planning one
    PASSES = 2  # over each
    MASK_BITS_PER_BYTE = 8
    # The team shares the subproblems if tasks would leave threads idle, and each is large enough for that.
    TASKS_TO_EVEN_OUT = 4  # per thread, from which it no longer matters that some threads get one more
    MIN_SHARED_ELEMENTS = 4 * TASK_ELEMENTS

# The gradients that a group norm sums over its images.
cdef enum:
    DSCALE
    DBIAS
    PARAMETERS

# How the whole problem is divided.
cdef struct NormPlan:
    const NormProblem* problem
    bint backward
    int64_t pixels  # of each image
    int64_t images  # that have statistics of their own; 1 for a batch norm
    int64_t splits  # of those
    int64_t chunk_channels  # in a subproblem
    int64_t chunks
    Mode mode  # in which the results are stored; it follows their whole size
    Team planned  # an unopened team that has reserved the scratch of one subproblem
    double* sums  # for a group norm going backward, [split][DSCALE, DBIAS][channel]; else NULL

# One subproblem at work. A thread that works alone keeps it in scratch, since stacks may be tiny.
cdef struct Subproblem:
    NormProblem problem
    Team alone  # that thread, as a team of one
    Normalize forward
    NormalizeGrad backward


cdef int64_t choose_chunk(const NormProblem* problem, int64_t pixels) noexcept nogil:
    # The fewest whole groups that are enough work, divide the channels evenly, and end on a byte of the mask. Only
    # planes lie together in memory, so an image in any other order is one chunk.
    cdef int64_t channels = problem.y.shape[1]
    cdef int64_t chunk = problem.group_size
    cdef int64_t elements
    if not (problem.per_image and walks_by_planes(problem)):
        return channels
    while chunk < channels:
        elements = chunk * pixels
        if elements >= MIN_SUBPROBLEM_ELEMENTS and channels % chunk == 0 and elements % MASK_BITS_PER_BYTE == 0:
            break
        chunk += problem.group_size
    return chunk


cdef inline void narrow_image(Image* image, int64_t index, int64_t channel, int64_t channels) noexcept nogil:
    # To one image of the batch, and a range of its channels.
    if image.present and image.data:
        image.data += index * image.step[0] + channel * image.step[1]
    image.shape[0], image.shape[1] = 1, channels


cdef inline void skip_values(Vector* vector, int64_t count) noexcept nogil:
    if vector.present:
        vector.data += count * vector.step


cdef void select_subproblem(const NormPlan* plan, NormProblem* part, int64_t image, int64_t channel) noexcept nogil:
    # Makes `part` the subproblem of one image, and of the chunk that starts at `channel`.
    cdef int64_t channels = plan.problem.y.shape[1]
    cdef NormInput* input = &part.input[0]
    part[0] = plan.problem[0]
    if not part.per_image:
        return
    narrow_image(&input.x, image, channel, plan.chunk_channels)
    narrow_image(&input.dx, image, channel, plan.chunk_channels)
    narrow_image(&part.y, image, channel, plan.chunk_channels)
    narrow_image(&part.z, image, channel, plan.chunk_channels)
    narrow_image(&part.dz, image, channel, plan.chunk_channels)
    skip_values(&input.scale, channel)
    skip_values(&input.bias, channel)
    skip_values(&input.mean, (image * channels + channel) // part.group_size)
    skip_values(&input.invstd, (image * channels + channel) // part.group_size)
    if part.mask:
        part.mask += (image * ceil_div(channels * plan.pixels, MASK_BITS_PER_BYTE)
                      + channel * plan.pixels // MASK_BITS_PER_BYTE)


cdef void plan_subproblem(const NormPlan* plan, Subproblem* sub, Team* team) noexcept nogil:
    # Plans the passes over `sub.problem`, and reserves their scratch with the team.
    if plan.backward:
        plan_normalize_grad(&sub.backward, &sub.problem, NULL, team)
        plan_dx(&sub.backward, plan.mode)
    else:
        sub.forward.problem = &sub.problem
        plan_normalize(&sub.forward, team)
        plan_measure(&sub.forward, team)
        team.kept_bytes = FORWARD_COEFFICIENTS * plan.chunk_channels * sub.forward.sweep.simd.real_bytes
        sub.forward.mode = plan.mode


cdef void run_forward(Normalize* norm, Team* team) noexcept nogil:
    cdef bint is_empty = norm.sweep.outer == 0
    cdef int which
    for which in range(FORWARD_COEFFICIENTS):
        norm.coefficients[0][which] = team.kept + which * norm.sweep.channels * norm.sweep.simd.real_bytes
    norm.moments[0] = run_measure(norm, team) if norm.problem.mode == NORM_TRAIN and not is_empty else NULL
    set_coefficients(norm, 0)
    run_normalize(norm, team)


cdef void run_backward(const NormPlan* plan, Subproblem* sub, int64_t split, int64_t channel,
                       Team* team) noexcept nogil:
    cdef int64_t channels = plan.problem.y.shape[1]
    cdef NormInput* input = &sub.problem.input[0]
    cdef double* sums
    if plan.sums:  # dscale and dbias are added to the split's float64 sums instead
        sums = plan.sums + PARAMETERS * split * channels + channel
        sub.backward.adds_to_parameters = True
        input.dscale = Vector(True, <char*>(sums + DSCALE * channels), FLOAT64, sizeof(double))
        input.dbias = Vector(True, <char*>(sums + DBIAS * channels), FLOAT64, sizeof(double))
    run_normalize_grad(&sub.backward, team)
    if input.dx.present:
        write_dx(&sub.backward, team)


cdef void run_task(const NormPlan* plan, int64_t task, Subproblem* sub, Team* team) noexcept nogil:
    # Each subproblem is planned again, for its own addresses. That must not change the open team, so it gets a copy.
    cdef int64_t split = task // plan.chunks
    cdef int64_t channel = task % plan.chunks * plan.chunk_channels
    cdef Team replanned = plan.planned
    cdef int64_t image
    for image in range(range_start(plan.images, plan.splits, split), range_start(plan.images, plan.splits, split + 1)):
        if not keep_going(team, 0):
            return
        select_subproblem(plan, &sub.problem, image, channel)
        plan_subproblem(plan, sub, &replanned)
        if plan.backward:
            run_backward(plan, sub, split, channel, team)
        else:
            run_forward(&sub.forward, team)


cdef void run_task_alone(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # The thread's scratch holds the Subproblem, and after it all scratch of a team of one.
    cdef Subproblem* sub = <Subproblem*>local
    sub.alone = (<const NormPlan*>args).planned
    open_subteam(&sub.alone, team, thread, local + round_up(sizeof(Subproblem), CACHE_LINE))
    run_task(<const NormPlan*>args, task, sub, &sub.alone)


cdef void write_parameter_gradient(const NormPlan* plan, const Vector* gradient, int which) noexcept nogil:
    # Adds up the splits' sums for DSCALE or DBIAS, in order.
    cdef int64_t channels = plan.problem.y.shape[1]
    cdef int64_t channel, split
    cdef double total
    for channel in range(channels if gradient.present else 0):
        total = 0
        for split in range(plan.splits):
            total += plan.sums[(PARAMETERS * split + which) * channels + channel]
        write_value(gradient, channel, total, plan.problem.accumulate)


cdef void divide_problem(NormPlan* plan, const NormProblem* problem, bint backward) noexcept nogil:
    cdef const int64_t* shape = problem.y.shape
    plan.problem, plan.backward, plan.sums = problem, backward, NULL
    plan.pixels = shape[2] * shape[3] * shape[4]
    plan.images = shape[0] if problem.per_image else 1
    plan.chunk_channels = choose_chunk(problem, plan.pixels)
    plan.chunks = shape[1] // plan.chunk_channels
    plan.splits = clamp(plan.images, 1, clamp(MAX_PARTIAL_SUMS // shape[1], 1, USUAL_MAX_SPLITS))
    plan.mode = write_mode(<double>shape[0] * shape[1] * plan.pixels * itemsize_of(problem.y.kind),
                           problem.accumulate)


cdef convgrad_status run_norm(convgrad_context* context, const NormProblem* problem, bint backward) noexcept nogil:
    require(problem.inputs == 1 and problem.y.shape[1] > 0 and problem.y.shape[1] % problem.group_size == 0)
    cdef const NormInput* input = &problem.input[0]
    cdef NormPlan plan
    cdef Subproblem sub
    cdef Team team
    divide_problem(&plan, problem, backward)
    init_team(&team, context)
    plan.planned = team
    select_subproblem(&plan, &sub.problem, 0, 0)
    plan_subproblem(&plan, &sub, &plan.planned)

    cdef int64_t tasks = plan.splits * plan.chunks
    cdef int64_t elements = problem.y.shape[0] * problem.y.shape[1] * plan.pixels
    cdef bint leaves_threads_idle = tasks < TASKS_TO_EVEN_OUT * team.size and tasks % team.size != 0
    cdef bint is_large = plan.chunk_channels * plan.pixels >= MIN_SHARED_ELEMENTS
    cdef bint shares_subproblems = tasks == 1 or (leaves_threads_idle and is_large)
    if shares_subproblems:
        team = plan.planned
    else:
        reserve(&team, 0, round_up(sizeof(Subproblem), CACHE_LINE) + scratch_for(&plan.planned, 1))
    cdef bint sums_over_images = problem.per_image and (input.dscale.present or input.dbias.present)
    cdef int64_t sums_at = round_up(team.kept_bytes, CACHE_LINE)
    cdef int64_t sums_bytes = PARAMETERS * plan.splits * problem.y.shape[1] * sizeof(double) if sums_over_images else 0
    team.kept_bytes = sums_at + sums_bytes
    if not open_team(&team):
        return team.status

    if sums_over_images:
        plan.sums = <double*>memset(team.kept + sums_at, 0, sums_bytes)
    cdef int64_t task
    cdef int threads
    if shares_subproblems:
        for task in range(tasks):
            run_task(&plan, task, &sub, &team)
    else:
        threads = threads_for(&team, min(tasks, elements // (TASK_ELEMENTS // PASSES)))
        run_tasks(&team, run_task_alone, &plan, tasks, 1, threads,
                  <double>PASSES * CYCLES_PER_ELEMENT * elements / tasks)
    if sums_over_images:
        write_parameter_gradient(&plan, &input.dscale, DSCALE)
        write_parameter_gradient(&plan, &input.dbias, DBIAS)
    return close_team(&team)
