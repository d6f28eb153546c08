"""Normalisation going forward, once the statistics are known. With gain = scale / sqrt(variance + eps):

    y = activation((x - mean) * gain + bias + residual)

The residual is z, or a second input that is normalised in the same way, or nothing. One pass (sweep.pyx) writes y and
the activation's mask. The mean is subtracted first, since folding it into the bias would cancel.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport AS_IN_MEMORY, BY_PLANES, NormInput
from convgrad._cpu.elementwise.moments cimport inverse_deviation, merge_splits, variance_of
from convgrad._cpu.elementwise.sweep cimport (
    INTERMEDIATE_BUFFER, RESIDUAL_BUFFER, SEGMENT_ELEMENTS, X_BUFFER, ChannelTables, Span, add_coefficient,
    begin_tables, choose_output, element_count, flat_span, plan_sweep, run_segment, run_sweep, segment_buffer,
    spread_writing, store_output, tables_memory,
)
from convgrad._cpu.kernels.simd cimport BIAS, FORWARD_COEFFICIENTS, GAIN, MEAN, SLOPE, WRITE, RoundKernel, Row, Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport keep_going_at, reserve, run_ranges
from convgrad._cpu.tensor.linear cimport add_axis, begin_linear, read_range
from convgrad._cpu.tensor.strided cimport Strided, get_real, image_array, is_planar, set_real, write_value

cdef enum:
    IMAGE_AXES = 5  # of an Image: the batch, the channels, and three spatial ones
    CHANNEL_AXIS = 1

# The arguments of a step over the channels of one input.
cdef struct InputStep:
    const Normalize* norm
    int index
    int64_t splits  # of its moments


# ---- The order of the elements, which the gradient shares

cdef bint walks_by_planes(const NormProblem* problem) noexcept nogil:
    # Whether elements are visited as [batch][channel][pixel], and not as [batch][pixel][channel].
    cdef Strided x = image_array(&problem.input[0].x, 1)
    return is_planar(&x) if problem.walk == AS_IN_MEMORY else problem.walk == BY_PLANES


cdef void plan_norm_sweep(Sweep* sweep, const NormProblem* problem) noexcept nogil:
    cdef const Image* x = &problem.input[0].x
    cdef int64_t pixels = x.shape[2] * x.shape[3] * x.shape[4]
    cdef int64_t inner = max(pixels, 1) if walks_by_planes(problem) else 1
    plan_sweep(sweep, simd_for(x.kind), x.shape[0] * pixels // inner, x.shape[CHANNEL_AXIS], inner, False)


cdef void linearize_operand(Linear* linear, const Image* image, const NormProblem* problem) noexcept nogil:
    # Views any image of the problem as one sequence in that order, whatever its own layout.
    cdef Strided array = image_array(image, 1)
    cdef bint planar = walks_by_planes(problem)
    cdef int axis
    begin_linear(linear, &array)
    for axis in range(IMAGE_AXES):
        if planar or axis != CHANNEL_AXIS:
            add_axis(linear, image.shape[axis], image.step[axis])
    if not planar:
        add_axis(linear, image.shape[CHANNEL_AXIS], image.step[CHANNEL_AXIS])


# ---- Statistics

cdef void set_range_of_coefficients(const void* args, int64_t first, int64_t end) noexcept nogil:
    # For a range of groups.
    cdef const Normalize* norm = (<const InputStep*>args).norm
    cdef int index = (<const InputStep*>args).index
    cdef const NormInput* input = &norm.problem.input[index]
    cdef const Simd* simd = simd_for(norm.problem.y.kind)
    cdef char** coefficients = <char**>norm.coefficients[index]
    cdef Moments* moments = norm.moments[index]
    cdef int64_t group_size = norm.problem.group_size
    cdef int64_t groups = norm.problem.y.shape[CHANNEL_AXIS] // group_size
    cdef int64_t group, channel
    cdef double mean, invstd, gain, lost
    if moments:
        merge_splits(moments, (<const InputStep*>args).splits, groups, first, end)
    for group in range(first, end):
        if moments:
            mean, invstd = moments[group].mean, inverse_deviation(&moments[group], norm.problem.eps)
        else:
            mean = value_or(&input.running_mean, group, 0)
            invstd = 1 / sqrt(value_or(&input.running_var, group, 1) + norm.problem.eps)
        for channel in range(group * group_size, (group + 1) * group_size):
            gain = value_or(&input.scale, channel, 1) * invstd
            set_real(simd, coefficients[<int>MEAN], channel, mean)
            set_real(simd, coefficients[<int>GAIN], channel, gain)
            # What rounding takes off the mean comes back through the bias. None is no term, even of an infinite gain.
            lost = mean - get_real(simd, coefficients[<int>MEAN], channel)
            set_real(simd, coefficients[<int>BIAS], channel,
                     value_or(&input.bias, channel, 0) - (lost * gain if lost else 0))
            set_real(simd, coefficients[<int>SLOPE], channel, value_or(&norm.problem.alpha, channel, 0))
        if input.mean.present:
            write_value(&input.mean, group, mean, False)
            write_value(&input.invstd, group, invstd, False)


cdef void set_coefficients(const Normalize* norm, int index, int64_t splits, Team* team) noexcept nogil:
    # Fills one input's coefficients from its statistics, whose splits it merges first. Also saves its mean and invstd,
    # if the problem has room for them.
    require(0 <= index < norm.problem.inputs and norm.problem.group_size > 0)
    cdef InputStep step = InputStep(norm, index, splits)
    run_ranges(team, set_range_of_coefficients, &step, norm.problem.y.shape[CHANNEL_AXIS] // norm.problem.group_size,
               MERGE_CYCLES * splits + CHANNEL_CYCLES * norm.problem.group_size)


cdef void update_running(const void* args, int64_t first, int64_t end) noexcept nogil:
    # Moves a batch norm's running statistics towards the batch's, in a range of channels. The variance is the unbiased
    # one.
    cdef const Normalize* norm = (<const InputStep*>args).norm
    cdef int index = (<const InputStep*>args).index
    cdef const NormInput* input = &norm.problem.input[index]
    cdef double kept = norm.problem.momentum
    cdef const Moments* batch
    cdef int64_t channel
    for channel in range(first, end):
        batch = &norm.moments[index][channel]
        write_value(&input.running_mean, channel,
                    kept * read_value(&input.running_mean, channel) + (1 - kept) * batch.mean, False)
        write_value(&input.running_var, channel, kept * read_value(&input.running_var, channel)
                    + (1 - kept) * variance_of(batch, batch.count - 1), False)


# ---- The pass

cdef inline void activate_into_y(const Normalize* norm, Row* segment, int64_t first, char* local) noexcept nogil:
    # Makes the next SIMD kernel the last one: it applies the activation, and writes y and the mask.
    segment.mask, segment.activation = norm.problem.mask, activation_of(norm.problem)
    choose_output(&norm.sweep, segment, &norm.y, first, norm.mode, local)


cdef inline void normalize_segment(const Normalize* norm, ChannelTables* tables, int64_t first, int64_t count,
                                   char* local) noexcept nogil:
    # A second input goes first, and its result is the residual of the other.
    cdef const NormProblem* problem = norm.problem
    cdef const Sweep* sweep = &norm.sweep
    cdef const Simd* simd = sweep.simd
    # The mask has to agree with y as it is stored, so a 16-bit y is rounded before the activation. Else this is NULL.
    cdef RoundKernel round_as_stored = simd.round[<int>problem.y.kind] if problem.mask else NULL
    cdef char* unactivated = segment_buffer(sweep, local, INTERMEDIATE_BUFFER)
    cdef Row segment
    cdef int index
    segment.first_bit, segment.count = first, count
    segment.dy = segment.residual = NULL
    if problem.z.present:
        segment.residual = read_range(simd, &norm.z, first, count, segment_buffer(sweep, local, RESIDUAL_BUFFER))
    for index in range(problem.inputs - 1, -1, -1):
        segment.x = read_range(simd, &norm.x[index], first, count, segment_buffer(sweep, local, X_BUFFER))
        segment.out, segment.mode = unactivated, WRITE
        segment.mask, segment.activation.kind = NULL, CONVGRAD_ACT_NONE
        if index == 0 and not round_as_stored:
            activate_into_y(norm, &segment, first, local)
        run_segment(&tables[index], simd.normalize, &segment, first)
        segment.residual = unactivated
    if round_as_stored:
        round_as_stored(unactivated, count)
        segment.x, segment.per_element, segment.extra_runs = unactivated, True, 0  # no coefficients are read
        activate_into_y(norm, &segment, first, local)
        simd.activate(&segment)
    store_output(sweep, &segment, &norm.y, first, norm.mode, local)


cdef void normalize_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Normalize* norm = <const Normalize*>args
    cdef Span span = flat_span(&norm.sweep, norm.sweep.writing_tasks, task)
    cdef int64_t first = span.first
    cdef int64_t end = span.first + span.length
    cdef ChannelTables tables[2]
    cdef int index, which
    for index in range(norm.problem.inputs):
        begin_tables(&tables[index], &norm.sweep, task, tables_memory(&norm.sweep, local, index), 0)
        for which in range(FORWARD_COEFFICIENTS):
            add_coefficient(&tables[index], norm.coefficients[index][which])
    while first < end and keep_going_at(team, thread, first // SEGMENT_ELEMENTS):
        normalize_segment(norm, tables, first, min(<int64_t>SEGMENT_ELEMENTS, end - first), local)
        first += SEGMENT_ELEMENTS


cdef void plan_normalize(Normalize* norm, Team* team) noexcept nogil:
    # Plans the pass for `norm.problem`, and reserves its scratch.
    require(norm.problem.inputs == 1 or (norm.problem.inputs == 2 and not norm.problem.z.present))
    cdef const NormProblem* problem = norm.problem
    cdef Sweep* sweep = &norm.sweep
    cdef int index
    plan_norm_sweep(sweep, problem)
    spread_writing(sweep, team.size)
    for index in range(problem.inputs):
        linearize_operand(&norm.x[index], &problem.input[index].x, problem)
    linearize_operand(&norm.y, &problem.y, problem)
    if problem.z.present:
        linearize_operand(&norm.z, &problem.z, problem)
    norm.mode = write_mode(<double>element_count(sweep) * norm.y.array.itemsize, False)
    reserve(team, 0, sweep.buffers_bytes + problem.inputs * sweep.tables_bytes)


cdef void run_normalize(const Normalize* norm, Team* team) noexcept nogil:
    # After set_coefficients for each input. Writes y and the mask, and then updates any running statistics.
    cdef InputStep step
    cdef int index
    run_sweep(&norm.sweep, team, normalize_task, norm, norm.sweep.writing_tasks)
    if norm.moments[0] and norm.problem.input[0].running_mean.present and not team.cancelled:
        for index in range(norm.problem.inputs):
            step = InputStep(norm, index, 1)
            run_ranges(team, update_running, &step, norm.sweep.channels, CHANNEL_CYCLES)
