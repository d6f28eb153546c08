"""Normalisation going backward. With g = dy * activation', d = x - mean and gain = scale * invstd:

    dz = g      dbias = sum(g)      dscale = invstd * sum(g * d)

    dalpha = sum(dy * t) where t <= 0, under a PReLU whose argument is t

    dx = gain * g  +  d * -invstd^2 * average(gain * g * d)  +  -average(gain * g)
                          `------------- DEVIATION_GAIN ------------'     `---- OFFSET ----'

The sums are over a channel, and the averages over all that shares its statistics. If those are frozen, dx is just the
first term. One pass (sweep.pyx) takes the sums and writes dz. A norm on its own then has a second pass for dx. In the
fused unit dx is never stored: the convolution's gradient forms it whenever it packs a block (tensor/prologue.pyx).

A ReLU's derivative comes from the saved mask. A smooth activation's needs its argument, which is computed again.
"""

from libc.math cimport frexp, isfinite, ldexp
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_ACT_NONE, CONVGRAD_ACT_PRELU
from convgrad._core.problem cimport NORM_TRAIN, NormInput, is_smooth
from convgrad._cpu.elementwise.normalize cimport (
    CHANNEL_CYCLES, activation_of, linearize_operand, plan_norm_sweep, value_or,
)
from convgrad._cpu.elementwise.sweep cimport (
    DY_BUFFER, RESIDUAL_BUFFER, SEGMENT_ELEMENTS, X_BUFFER, ChannelTables, Span, add_coefficient, begin_tables,
    choose_output, element_count, flat_span, run_segment, run_sweep, segment_buffer, span_of, spread_writing,
    store_output, sweep_threads, tables_memory, total_sums,
)
from convgrad._cpu.kernels.simd cimport (
    BIAS, COEFFICIENTS, DEVIATION_GAIN, GAIN, MEAN, OFFSET, RESCALE, SLOPE, WRITE, Row, Simd,
)
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport RangeFunction, keep_going_at, reserve, run_ranges
from convgrad._cpu.tensor.linear cimport read_range
from convgrad._cpu.tensor.strided cimport image_array, read_value, real_kind, set_real, write_value

# The sums of each channel, in the order of the SIMD kernel norm_sums.
cdef enum:
    SUM_OF_G
    SUM_OF_G_D
    SUM_OF_D
    SUM_OF_DALPHA  # under PReLU only
    MOST_SUMS

cdef enum:
    KNOWN_COEFFICIENTS = DEVIATION_GAIN  # how many come before DEVIATION_GAIN, and so do not depend on the sums

# The arguments of a step over the channels of one input.
cdef struct InputStep:
    const NormalizeGrad* grad
    const Team* team
    int index

# Between these, products with d stay far inside the range of a real.
cdef double MIN_ORDINARY_INVSTD = 1e-6
cdef double MAX_ORDINARY_INVSTD = 1e6


cdef inline double rescale_for(double invstd) noexcept nogil:
    # The RESCALE coefficient: a power of 2, and so exact, that brings extreme deviations near to 1. The SIMD kernels
    # take d times this.
    cdef int exponent
    if MIN_ORDINARY_INVSTD < invstd < MAX_ORDINARY_INVSTD or not isfinite(invstd):
        return 1
    frexp(invstd, &exponent)
    return ldexp(0.5, exponent)


cdef inline double* partial_sums(const NormalizeGrad* grad, const Team* team, int index, int64_t split) noexcept nogil:
    # Shared scratch is [input][split][sum][channel].
    return <double*>team.shared + (index * grad.sweep.splits + split) * grad.sum_count * grad.sweep.channels


cdef void begin_input_tables(const NormalizeGrad* grad, int index, ChannelTables* tables, int64_t task, char* local,
                             int coefficient_count, int sum_count) noexcept nogil:
    cdef int which
    begin_tables(tables, &grad.sweep, task, tables_memory(&grad.sweep, local, index), sum_count)
    for which in range(coefficient_count):
        add_coefficient(tables, grad.norms[index].coefficients[which])


cdef void read_segment(const NormalizeGrad* grad, Row* segment, int64_t first, const Span* span, char* local,
                       bint from_saved_g) noexcept nogil:
    # Sets all that a SIMD kernel needs to find g, but for x. Where g was saved, it stands for a dy with no activation.
    cdef const Sweep* sweep = &grad.sweep
    segment.first_bit, segment.count = first, min(<int64_t>SEGMENT_ELEMENTS, span.first + span.length - first)
    segment.dy = read_range(sweep.simd, &grad.saved_g if from_saved_g else &grad.dy, first, segment.count,
                            segment_buffer(sweep, local, DY_BUFFER))
    segment.residual = segment.out = NULL
    segment.mask, segment.activation = grad.problem.mask, activation_of(grad.problem)
    if from_saved_g:
        segment.activation.kind = CONVGRAD_ACT_NONE
    elif grad.problem.z.present:
        segment.residual = read_range(sweep.simd, &grad.z, first, segment.count,
                                      segment_buffer(sweep, local, RESIDUAL_BUFFER))


cdef inline const char* read_x(const NormalizeGrad* grad, int index, const Row* segment, char* local) noexcept nogil:
    return read_range(grad.sweep.simd, &grad.x[index], segment.first_bit, segment.count,
                      segment_buffer(&grad.sweep, local, X_BUFFER))


# ---- The pass for the sums

cdef const char* normalize_other_input(const NormalizeGrad* grad, int other, ChannelTables* tables, const Row* segment,
                                       char* local) noexcept nogil:
    # With two inputs, each one's residual is the other, normalised. This computes that again, and returns it.
    cdef const Sweep* sweep = &grad.sweep
    cdef Row row = segment[0]
    cdef int sum_count = tables.sum_count
    row.out, row.mode = segment_buffer(sweep, local, RESIDUAL_BUFFER), WRITE
    row.residual, row.activation.kind = NULL, CONVGRAD_ACT_NONE
    row.x = read_range(sweep.simd, &grad.x[other], row.first_bit, row.count, row.out)
    tables.sum_count = 0  # these elements must not count towards the next flush
    run_segment(tables, sweep.simd.normalize, &row, row.first_bit)
    tables.sum_count = sum_count
    return row.out


cdef void sum_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    # A task is a split. It leaves its partial_sums, and saves g if there is a place for that.
    cdef const NormalizeGrad* grad = <const NormalizeGrad*>args
    cdef const NormProblem* problem = grad.problem
    cdef const Sweep* sweep = &grad.sweep
    cdef Span span = span_of(sweep, task)
    cdef int64_t first = span.first
    cdef ChannelTables tables[2]
    cdef Row segment
    cdef int index, which
    for index in range(problem.inputs):
        begin_input_tables(grad, index, &tables[index], task, local, KNOWN_COEFFICIENTS, grad.sum_count)

    while first < span.first + span.length and keep_going_at(team, thread, first // SEGMENT_ELEMENTS):
        read_segment(grad, &segment, first, &span, local, False)
        if grad.saved_g.array.data:  # there is then only one input
            choose_output(sweep, &segment, &grad.saved_g, first, grad.g_mode, local)
            if not grad.needs_sums[0]:  # or else norm_sums writes g as well
                segment.per_element, segment.extra_runs = True, 0  # no coefficients are read
                sweep.simd.relu_grad(&segment)  # with no mask it copies
        for index in range(problem.inputs):
            if grad.needs_sums[index]:
                if grad.norms[index].sibling:
                    segment.residual = normalize_other_input(grad, 1 - index, &tables[1 - index], &segment, local)
                segment.x = read_x(grad, index, &segment, local)
                run_segment(&tables[index], sweep.simd.norm_sums, &segment, first)
        store_output(sweep, &segment, &grad.saved_g, first, grad.g_mode, local)
        first += SEGMENT_ELEMENTS

    for index in range(problem.inputs):
        total_sums(&tables[index])
        for which in range(grad.sum_count):
            memcpy(partial_sums(grad, team, index, task) + which * sweep.channels, tables[index].totals[which],
                   sweep.channels * sizeof(double))


cdef const double* merge_partial_sums(const InputStep* step, int64_t first, int64_t end) noexcept nogil:
    # For a range of channels, adds the splits' sums in order to those of the first. Returns that split's.
    cdef int64_t channels = step.grad.sweep.channels
    cdef double* sums = partial_sums(step.grad, step.team, step.index, 0)
    cdef const double* part
    cdef int64_t split, which, entry
    for split in range(1, step.grad.sweep.splits):
        part = partial_sums(step.grad, step.team, step.index, split)
        for which in range(step.grad.sum_count):
            for entry in range(which * channels + first, which * channels + end):
                sums[entry] += part[entry]
    return sums


cdef void use_range_of_sums(const void* args, int64_t first, int64_t end) noexcept nogil:
    # For a range of groups, writes the gradients of one input's parameters, and its DEVIATION_GAIN and OFFSET.
    # The saved mean was rounded, so d does not quite average 0. That average is taken out of d wherever it is used.
    cdef const InputStep* step = <const InputStep*>args
    cdef const NormalizeGrad* grad = step.grad
    cdef int index = step.index
    cdef const NormInput* input = &grad.problem.input[index]
    cdef const NormGrad* norm = &grad.norms[index]
    cdef const Sweep* sweep = &grad.sweep
    cdef int64_t group_size = grad.problem.group_size
    cdef double share = 1.0 / max(sweep.outer * sweep.inner * group_size, 1)  # of one element in an average
    cdef const double* sums = merge_partial_sums(step, first * group_size, end * group_size)
    cdef const double* sum_g = sums + SUM_OF_G * sweep.channels
    cdef const double* sum_g_d = sums + SUM_OF_G_D * sweep.channels
    cdef const double* sum_d = sums + SUM_OF_D * sweep.channels
    cdef double invstd, rescaled_invstd, gain, average_d, centred_g_d, sum_gain_g, sum_gain_g_d, tilt
    cdef int64_t group, channel
    for group in range(first, end):
        invstd = read_value(&input.invstd, group)
        rescaled_invstd = invstd / rescale_for(invstd)  # which goes with a rescaled d
        average_d = sum_gain_g = sum_gain_g_d = 0
        for channel in range(group * group_size, (group + 1) * group_size):
            average_d += sum_d[channel] * share
        for channel in range(group * group_size, (group + 1) * group_size):
            centred_g_d = sum_g_d[channel] if norm.frozen else sum_g_d[channel] - average_d * sum_g[channel]
            gain = value_or(&input.scale, channel, 1) * invstd
            sum_gain_g += gain * sum_g[channel]
            sum_gain_g_d += gain * centred_g_d
            if input.dscale.present:
                write_value(&input.dscale, channel, rescaled_invstd * centred_g_d if sweep.outer else 0,
                            grad.adds_to_parameters)
            if input.dbias.present:
                write_value(&input.dbias, channel, sum_g[channel], grad.adds_to_parameters)
            if input.dalpha.present:
                write_value(&input.dalpha, channel, sums[SUM_OF_DALPHA * sweep.channels + channel],
                            grad.adds_to_parameters)
        tilt = -rescaled_invstd * rescaled_invstd * sum_gain_g_d * share
        for channel in range(group * group_size, (group + 1) * group_size):
            set_real(sweep.simd, norm.coefficients[<int>DEVIATION_GAIN], channel, tilt)
            set_real(sweep.simd, norm.coefficients[<int>OFFSET], channel, -sum_gain_g * share - tilt * average_d)


cdef void plan_input(NormalizeGrad* grad, int index, int64_t groups) noexcept nogil:
    # `groups` are those of the convolution that will read the input's gradient.
    cdef const NormProblem* problem = grad.problem
    cdef const NormInput* input = &problem.input[index]
    cdef NormGrad* norm = &grad.norms[index]
    cdef bint has_smooth_activation = is_smooth(problem.activation)
    norm.conv, norm.channels = image_array(&input.x, groups), input.x.shape[1] // groups
    norm.mask, norm.frozen, norm.activation = problem.mask, problem.mode != NORM_TRAIN, activation_of(problem)
    norm.sibling = &grad.norms[1 - index] if has_smooth_activation and problem.inputs == 2 else NULL
    norm.residual = image_array(&problem.input[1 - index].x if norm.sibling else &problem.z, groups)
    cdef bint for_parameters = input.dscale.present or input.dbias.present or input.dalpha.present
    cdef bint for_dx = input.needs_dx and not norm.frozen
    cdef bint for_dz = has_smooth_activation and problem.dz.present  # only norm_sums writes such a g
    grad.needs_sums[index] = for_parameters or for_dx or for_dz
    linearize_operand(&grad.x[index], &input.x, problem)


cdef void plan_normalize_grad(NormalizeGrad* grad, const NormProblem* problem, const UnitConv* convs,
                              Team* team) noexcept nogil:
    # Also reserves the scratch, and sets the team's kept scratch to that of the coefficients.
    require(problem.inputs == 1 or (problem.inputs == 2 and not problem.z.present and not problem.dz.present))
    cdef Sweep* sweep = &grad.sweep
    cdef int index
    grad.problem, grad.needs_sums[1], grad.adds_to_parameters = problem, False, problem.accumulate
    grad.sum_count = <int>MOST_SUMS if problem.activation == CONVGRAD_ACT_PRELU else <int>SUM_OF_DALPHA
    plan_norm_sweep(sweep, problem)
    for index in range(problem.inputs):
        plan_input(grad, index, convs[index].geometry.groups if convs else 1)
    linearize_operand(&grad.dy, &problem.y, problem)
    if problem.z.present:
        linearize_operand(&grad.z, &problem.z, problem)
    linearize_operand(&grad.saved_g, &problem.dz, problem)
    grad.g_mode = write_mode(<double>element_count(sweep) * grad.dy.array.itemsize, problem.accumulate)
    team.kept_bytes = problem.inputs * COEFFICIENTS * sweep.channels * sweep.simd.real_bytes
    reserve(team, problem.inputs * sweep.splits * grad.sum_count * sweep.channels * sizeof(double),
            sweep.buffers_bytes + problem.inputs * sweep.tables_bytes)


cdef void set_known_coefficients(const void* args, int64_t first, int64_t end) noexcept nogil:
    # For a range of groups, fills those of one input's coefficients that follow from the saved statistics. They are the
    # forward pass's, but for what rounding took off the mean.
    cdef const NormalizeGrad* grad = (<const InputStep*>args).grad
    cdef int index = (<const InputStep*>args).index
    cdef const NormInput* input = &grad.problem.input[index]
    cdef const Simd* simd = grad.sweep.simd
    cdef char** coefficients = <char**>grad.norms[index].coefficients
    cdef int64_t group_size = grad.problem.group_size
    cdef int64_t group, channel
    cdef double mean, invstd
    for group in range(first, end):
        mean, invstd = read_value(&input.mean, group), read_value(&input.invstd, group)
        for channel in range(group * group_size, (group + 1) * group_size):
            set_real(simd, coefficients[<int>MEAN], channel, mean)
            set_real(simd, coefficients[<int>GAIN], channel, value_or(&input.scale, channel, 1) * invstd)
            set_real(simd, coefficients[<int>BIAS], channel, value_or(&input.bias, channel, 0))
            set_real(simd, coefficients[<int>SLOPE], channel, value_or(&grad.problem.alpha, channel, 0))
            set_real(simd, coefficients[<int>RESCALE], channel, rescale_for(invstd))


cdef void step_over_groups(const NormalizeGrad* grad, Team* team, int index, RangeFunction run,
                           int64_t splits) noexcept nogil:
    cdef InputStep step = InputStep(grad, team, index)
    cdef int64_t group_size = grad.problem.group_size
    run_ranges(team, run, &step, grad.sweep.channels // group_size, (MOST_SUMS * splits + CHANNEL_CYCLES) * group_size)


cdef void begin_normalize_grad(NormalizeGrad* grad, Team* team) noexcept nogil:
    # The coefficients lie in the team's kept scratch.
    cdef int64_t coefficient_bytes = grad.sweep.channels * grad.sweep.simd.real_bytes
    cdef int index, which
    sweep_threads(&grad.sweep, team, grad.sweep.tasks)  # if the pass will wake the team, this step may use it too
    for index in range(grad.problem.inputs):
        for which in range(COEFFICIENTS):
            grad.norms[index].coefficients[which] = team.kept + (index * COEFFICIENTS + which) * coefficient_bytes
        step_over_groups(grad, team, index, set_known_coefficients, 0)


cdef void use_sums(const NormalizeGrad* grad, Team* team) noexcept nogil:
    cdef int index
    for index in range(grad.problem.inputs):
        if grad.needs_sums[index]:
            step_over_groups(grad, team, index, use_range_of_sums, grad.sweep.splits)


cdef void run_normalize_grad(NormalizeGrad* grad, Team* team) noexcept nogil:
    # Writes dz, dscale and dbias, and completes `norms`.
    begin_normalize_grad(grad, team)
    if summing_tasks(grad):
        run_sweep(&grad.sweep, team, sum_task, grad, summing_tasks(grad))
    use_sums(grad, team)


# ---- The pass for dx

cdef void dx_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const NormalizeGrad* grad = <const NormalizeGrad*>args
    cdef const Sweep* sweep = &grad.sweep
    cdef int coefficient_count = <int>KNOWN_COEFFICIENTS if grad.norms[0].frozen else <int>COEFFICIENTS
    cdef Span span = flat_span(sweep, sweep.writing_tasks, task)
    cdef int64_t first = span.first
    cdef ChannelTables tables
    cdef Row segment
    begin_input_tables(grad, 0, &tables, task, local, coefficient_count, 0)
    while first < span.first + span.length and keep_going_at(team, thread, first // SEGMENT_ELEMENTS):
        read_segment(grad, &segment, first, &span, local, grad.dx_reads_saved_g)
        segment.x = read_x(grad, 0, &segment, local)
        choose_output(sweep, &segment, &grad.dx, first, grad.dx_mode, local)
        run_segment(&tables, sweep.simd.norm_grad, &segment, first)
        store_output(sweep, &segment, &grad.dx, first, grad.dx_mode, local)
        first += SEGMENT_ELEMENTS


cdef void plan_dx(NormalizeGrad* grad, Mode mode, int64_t threads) noexcept nogil:
    # A smooth activation's derivative costs more than a store and a load. So the first pass saves g, if it can do so
    # without rounding: in dz, or failing that in dx, which then has to stay in the cache.
    require(grad.problem.inputs == 1)
    cdef const NormProblem* problem = grad.problem
    spread_writing(&grad.sweep, threads)
    linearize_operand(&grad.dx, &problem.input[0].dx, problem)
    grad.dx_mode = grad.g_mode = mode
    cdef bint has_both_passes = grad.needs_sums[0] and problem.input[0].dx.present
    cdef bint can_save_exactly = problem.y.kind == real_kind(grad.sweep.simd) and not problem.accumulate
    grad.dx_reads_saved_g = is_smooth(problem.activation) and has_both_passes and can_save_exactly
    if grad.dx_reads_saved_g and not problem.dz.present:
        grad.saved_g, grad.dx_mode, grad.g_mode = grad.dx, WRITE, WRITE
