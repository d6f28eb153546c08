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

Where there are enough tasks, each thread takes whole ones and works on them alone. Otherwise the team takes a wave of
subproblems at a time, as many as keep it busy, and shares each pass over all of those. The bits are the same
either way.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport FLOAT64, NORM_TRAIN, Image, NormInput, Vector
from convgrad._cpu.elementwise.measure cimport measure_task, plan_measure
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.normalize cimport (
    CHANNEL_CYCLES, Normalize, normalize_task, plan_normalize, run_normalize, set_coefficients, walks_by_planes,
)
from convgrad._cpu.elementwise.normalize_grad cimport (
    NormalizeGrad, begin_normalize_grad, dx_task, plan_dx, plan_normalize_grad, sum_task, summing_tasks, use_sums,
)
from convgrad._cpu.elementwise.sweep cimport (
    CYCLES_PER_ELEMENT, MAX_PARTIAL_SUMS, TASK_ELEMENTS, USUAL_MAX_SPLITS, Sweep, run_sweep,
)
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS, Mode
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, balanced_size, ceil_div, clamp, range_start, round_up
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport (
    TaskFunction, Team, close_team, init_team, keep_going, open_subteam, open_team, reserve, run_ranges, run_tasks,
    scratch_for, threads_for,
)
from convgrad._cpu.tensor.strided cimport itemsize_of, write_value

cdef enum:
    MIN_SUBPROBLEM_ELEMENTS = 16384  # enough to pay for planning one
    PASSES = 2  # over each
    MASK_BITS_PER_BYTE = 8
    # The team takes waves if whole tasks would leave threads idle, and each subproblem is large enough to share.
    TASKS_TO_EVEN_OUT = 6  # per thread, from which it no longer matters that some threads get one more
    MIN_SHARED_ELEMENTS = 2 * TASK_ELEMENTS
    MAX_WAVE_BYTES = 16 << 20  # of scratch

# The gradients that a group norm sums over its images.
cdef enum:
    DSCALE
    DBIAS
    DALPHA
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
    double* sums  # for a group norm going backward, [split][parameter][channel]; else NULL

# One subproblem at work. Unless it is the only one, it stands in scratch, since stacks may be tiny. The scratch of its
# team follows it there.
cdef struct Subproblem:
    NormProblem problem
    Team alone  # a team of one, for the thread that works on it
    Normalize forward
    NormalizeGrad backward

# A subproblem has two passes, and a short step before each.
cdef enum Stage:
    BEGINNING
    SUMMING
    MERGING
    WRITING

# One image of each of some consecutive tasks.
cdef struct Wave:
    const NormPlan* plan
    char* subproblems
    int64_t subproblem_bytes
    int64_t first_task
    int64_t count  # of subproblems
    int64_t nth_image  # of its split
    Stage stage
    int64_t parts  # into which the stage is divided, for each subproblem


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
    skip_values(&part.alpha, channel)
    skip_values(&input.mean, (image * channels + channel) // part.group_size)
    skip_values(&input.invstd, (image * channels + channel) // part.group_size)
    if part.mask:
        part.mask += (image * ceil_div(channels * plan.pixels, MASK_BITS_PER_BYTE)
                      + channel * plan.pixels // MASK_BITS_PER_BYTE)


cdef void plan_subproblem(const NormPlan* plan, Subproblem* sub, Team* team) noexcept nogil:
    # Plans the passes over `sub.problem`, and reserves their scratch with the team.
    if plan.backward:
        plan_normalize_grad(&sub.backward, &sub.problem, NULL, team)
        plan_dx(&sub.backward, plan.mode, team.size)
    else:
        sub.forward.problem = &sub.problem
        plan_normalize(&sub.forward, team)
        plan_measure(&sub.forward, team)
        team.kept_bytes = FORWARD_COEFFICIENTS * plan.chunk_channels * sub.forward.sweep.simd.real_bytes
        sub.forward.mode = plan.mode


cdef inline const Sweep* sweep_of(const NormPlan* plan, const Subproblem* sub) noexcept nogil:
    return &sub.backward.sweep if plan.backward else &sub.forward.sweep


cdef inline const void* pass_args(const NormPlan* plan, const Subproblem* sub) noexcept nogil:
    return <const void*>&sub.backward if plan.backward else <const void*>&sub.forward


cdef TaskFunction pass_function(const NormPlan* plan, Stage stage) noexcept nogil:
    if stage == SUMMING:
        return sum_task if plan.backward else measure_task
    return dx_task if plan.backward else normalize_task


cdef int64_t pass_tasks(const NormPlan* plan, const Subproblem* sub, Stage stage) noexcept nogil:
    # 0 if the subproblem has no such pass.
    cdef const Sweep* sweep = sweep_of(plan, sub)
    if stage == WRITING:
        return sweep.writing_tasks if not plan.backward or sub.problem.input[0].dx.present else 0
    if plan.backward:
        return summing_tasks(&sub.backward)
    return sweep.tasks if sub.problem.mode == NORM_TRAIN and sweep.outer else 0


cdef inline int64_t first_image(const NormPlan* plan, int64_t split) noexcept nogil:
    return range_start(plan.images, plan.splits, split)


cdef void begin_subproblem(const NormPlan* plan, Subproblem* sub, int64_t task, int64_t image, int threads,
                           Team* team) noexcept nogil:
    # Each subproblem is planned again, for its own addresses and for the threads that will share it. That must not
    # change the open team, so it gets a copy.
    cdef int64_t channels = plan.problem.y.shape[1]
    cdef int64_t channel = task % plan.chunks * plan.chunk_channels
    cdef NormInput* input = &sub.problem.input[0]
    cdef Team replanned = plan.planned
    cdef double* sums
    cdef int which
    replanned.size = threads
    select_subproblem(plan, &sub.problem, image, channel)
    plan_subproblem(plan, sub, &replanned)
    if not plan.backward:
        for which in range(FORWARD_COEFFICIENTS):
            sub.forward.coefficients[0][which] = (
                team.kept + which * plan.chunk_channels * sub.forward.sweep.simd.real_bytes)
        sub.forward.moments[0] = <Moments*>team.shared if pass_tasks(plan, sub, SUMMING) else NULL
        return
    if plan.sums:  # the parameters' gradients are added to the split's float64 sums instead
        sums = plan.sums + PARAMETERS * (task // plan.chunks) * channels + channel
        sub.backward.adds_to_parameters = True
        input.dscale = Vector(True, <char*>(sums + DSCALE * channels), FLOAT64, sizeof(double))
        input.dbias = Vector(True, <char*>(sums + DBIAS * channels), FLOAT64, sizeof(double))
        input.dalpha = Vector(input.dalpha.present, <char*>(sums + DALPHA * channels), FLOAT64, sizeof(double))
    begin_normalize_grad(&sub.backward, team)


cdef void make_coefficients(const NormPlan* plan, Subproblem* sub, Team* team) noexcept nogil:
    if plan.backward:
        use_sums(&sub.backward, team)
    else:
        set_coefficients(&sub.forward, 0, pass_tasks(plan, sub, SUMMING), team)


cdef void run_pass(const NormPlan* plan, const Subproblem* sub, Stage stage, Team* team) noexcept nogil:
    cdef int64_t tasks = pass_tasks(plan, sub, stage)
    if stage == WRITING and not plan.backward:
        run_normalize(&sub.forward, team)  # which also updates a batch norm's running statistics
    elif tasks:
        run_sweep(sweep_of(plan, sub), team, pass_function(plan, stage), pass_args(plan, sub), tasks)


cdef void run_task(const NormPlan* plan, int64_t task, Subproblem* sub, Team* team) noexcept nogil:
    cdef int64_t split = task // plan.chunks
    cdef int64_t image
    for image in range(first_image(plan, split), first_image(plan, split + 1)):
        if not keep_going(team, 0):
            return
        begin_subproblem(plan, sub, task, image, team.size, team)
        run_pass(plan, sub, SUMMING, team)
        make_coefficients(plan, sub, team)
        run_pass(plan, sub, WRITING, team)


cdef inline int64_t subproblem_bytes(const NormPlan* plan, int threads) noexcept nogil:
    return round_up(sizeof(Subproblem), CACHE_LINE) + scratch_for(&plan.planned, threads)


cdef inline void open_alone(const NormPlan* plan, Subproblem* sub, Team* alone, Team* team, int thread) noexcept nogil:
    alone[0] = plan.planned
    open_subteam(alone, team, thread, <char*>sub + round_up(sizeof(Subproblem), CACHE_LINE))


cdef void run_task_alone(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef Subproblem* sub = <Subproblem*>local
    open_alone(<const NormPlan*>args, sub, &sub.alone, team, thread)
    run_task(<const NormPlan*>args, task, sub, &sub.alone)


cdef void run_part_of_wave(const void* args, Team* team, int64_t part, char* local, int thread) noexcept nogil:
    cdef const Wave* wave = <const Wave*>args
    cdef const NormPlan* plan = wave.plan
    cdef Subproblem* sub = <Subproblem*>(wave.subproblems + part // wave.parts * wave.subproblem_bytes)
    cdef int64_t task = wave.first_task + part // wave.parts
    cdef int64_t image = first_image(plan, task // plan.chunks) + wave.nth_image
    cdef Team alone
    if image >= first_image(plan, task // plan.chunks + 1):
        return
    open_alone(plan, sub, &alone, team, thread)
    if wave.stage == BEGINNING:
        begin_subproblem(plan, sub, task, image, 1, &alone)
    elif wave.stage == MERGING:
        make_coefficients(plan, sub, &alone)
    else:
        pass_function(plan, wave.stage)(pass_args(plan, sub), &alone, part % wave.parts, local, 0)


cdef void run_waves(const NormPlan* plan, const Subproblem* typical, int64_t wave_size, Team* team) noexcept nogil:
    # The subproblems stand in shared scratch. A thread needs only its local scratch of its own.
    cdef int64_t tasks = plan.splits * plan.chunks
    cdef double elements = <double>plan.chunk_channels * plan.pixels
    cdef int threads = threads_for(team, tasks * sweep_of(plan, typical).tasks, PASSES * tasks * elements)
    cdef Wave wave
    cdef int64_t nth_image, index
    cdef int stage
    wave.plan, wave.subproblems, wave.subproblem_bytes = plan, team.shared, subproblem_bytes(plan, 0)
    for nth_image in range(ceil_div(plan.images, plan.splits)):
        for index in range(ceil_div(tasks, wave_size)):
            wave.nth_image, wave.first_task = nth_image, index * wave_size
            wave.count = min(wave_size, tasks - wave.first_task)
            for stage in range(<int>WRITING + 1):
                wave.stage = <Stage>stage
                wave.parts = pass_tasks(plan, typical, wave.stage) if wave.stage in (SUMMING, WRITING) else 1
                run_tasks(team, run_part_of_wave, &wave, wave.count * wave.parts, 1,
                          threads if wave.count * wave.parts > 1 else 1,
                          CYCLES_PER_ELEMENT * elements / max(wave.parts, 1))


cdef void write_parameter_gradients(const void* args, int64_t first, int64_t end) noexcept nogil:
    # For a range of channels, adds up the splits' sums in order.
    cdef const NormPlan* plan = <const NormPlan*>args
    cdef int64_t channels = plan.problem.y.shape[1]
    cdef const NormInput* input = &plan.problem.input[0]
    cdef const Vector* gradient
    cdef int64_t channel, split
    cdef double total
    cdef int which
    for which in range(PARAMETERS):
        gradient = &input.dscale if which == DSCALE else &input.dbias if which == DBIAS else &input.dalpha
        for channel in range(first, end if gradient.present else first):
            total = 0
            for split in range(plan.splits):
                total += plan.sums[(PARAMETERS * split + which) * channels + channel]
            write_value(gradient, channel, total, plan.problem.accumulate)


cdef int64_t choose_wave_size(const NormPlan* plan, const Subproblem* typical, int64_t threads) noexcept nogil:
    # The subproblems that the team shares at a time, or 0 if each thread is to work alone.
    cdef int64_t tasks = plan.splits * plan.chunks
    cdef bint leaves_threads_idle = tasks < TASKS_TO_EVEN_OUT * threads and tasks % threads != 0
    if not leaves_threads_idle or plan.chunk_channels * plan.pixels < MIN_SHARED_ELEMENTS:
        return 0
    cdef int64_t enough = ceil_div(2 * TASKS_TO_EVEN_OUT * threads, sweep_of(plan, typical).tasks)
    return balanced_size(tasks, min(2 * enough, MAX_WAVE_BYTES // subproblem_bytes(plan, 0)), 1)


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
    plan.planned.size = 1
    select_subproblem(&plan, &sub.problem, 0, 0)
    plan_subproblem(&plan, &sub, &plan.planned)

    cdef int64_t tasks = plan.splits * plan.chunks
    cdef int64_t elements = problem.y.shape[0] * problem.y.shape[1] * plan.pixels
    cdef int64_t wave_size = choose_wave_size(&plan, &sub, team.size)
    if tasks == 1:
        reserve(&team, plan.planned.shared_bytes, plan.planned.local_bytes)
        team.kept_bytes = plan.planned.kept_bytes
    elif wave_size:
        reserve(&team, wave_size * subproblem_bytes(&plan, 0), plan.planned.local_bytes)
    else:
        reserve(&team, 0, subproblem_bytes(&plan, 1))
    cdef bint sums_over_images = problem.per_image and (
        input.dscale.present or input.dbias.present or input.dalpha.present)
    cdef int64_t sums_at = round_up(team.kept_bytes, CACHE_LINE)
    cdef int64_t sums_bytes = PARAMETERS * plan.splits * problem.y.shape[1] * sizeof(double) if sums_over_images else 0
    team.kept_bytes = sums_at + sums_bytes
    if not open_team(&team):
        return team.status

    if sums_over_images:
        plan.sums = <double*>memset(team.kept + sums_at, 0, sums_bytes)
    cdef int threads
    if tasks == 1:
        run_task(&plan, 0, &sub, &team)
    elif wave_size:
        run_waves(&plan, &sub, wave_size, &team)
    else:
        threads = threads_for(&team, tasks if PASSES * elements >= 2 * TASK_ELEMENTS else 1, PASSES * elements)
        run_tasks(&team, run_task_alone, &plan, tasks, 1, threads,
                  <double>PASSES * CYCLES_PER_ELEMENT * elements / tasks)
    if sums_over_images:
        run_ranges(&team, write_parameter_gradients, &plan, problem.y.shape[1], CHANNEL_CYCLES + 3 * plan.splits)
    return close_team(&team)
