"""Normalisation going forward: y = activation((conv - mean) * scale * invstd + bias + residual).

`conv` and its statistics are given, and one pass writes y and the mask. The mean is subtracted first, since folding it
into the bias would cancel.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport AS_IN_MEMORY, BY_PLANES, NormInput
from convgrad._cpu.elementwise.moments cimport inverse_deviation, variance_of
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Tally, add_coefficient, aim_strip, begin_tally, land_strip, plan_sweep, run_strip, run_sweep, span_of,
    spare_strip,
)
from convgrad._cpu.kernels.simd cimport BIAS, GAIN, MEAN, WRITE, RoundKernel, Row, Simd
from convgrad._cpu.runtime.processor cimport simd_for, write_mode
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport add_axis, begin_linear, read_range
from convgrad._cpu.tensor.strided cimport Strided, get_real, image_array, is_planar, read_value, set_real, write_value


cdef bint has_planes(const NormProblem* problem) noexcept nogil:
    cdef Strided conv = image_array(&problem.input[0].x, 1)
    return is_planar(&conv) if problem.walk == AS_IN_MEMORY else problem.walk == BY_PLANES


cdef void plan_unit_sweep(Sweep* sweep, const NormProblem* problem) noexcept nogil:
    cdef const Image* conv = &problem.input[0].x
    cdef int64_t pixels = conv.shape[2] * conv.shape[3] * conv.shape[4]
    cdef int64_t inner = max(pixels, 1) if has_planes(problem) else 1
    plan_sweep(sweep, simd_for(conv.kind), conv.shape[0] * pixels // inner, conv.shape[1], inner, False)


cdef void linearize_like_conv(Linear* linear, const Image* image, const NormProblem* problem) noexcept nogil:
    cdef Strided array = image_array(image, 1)
    cdef bint planar = has_planes(problem)
    cdef int axis
    begin_linear(linear, &array)
    for axis in range(5):
        if planar or axis != 1:
            add_axis(linear, image.shape[axis], image.step[axis])
    if not planar:
        add_axis(linear, image.shape[1], image.step[1])


cdef void set_coefficients(Normalize* norm, int index) noexcept nogil:
    cdef const NormInput* input = &norm.problem.input[index]
    cdef const Simd* simd = simd_for(norm.problem.y.kind)
    cdef char** coefficients = norm.coefficients[index]
    cdef Moments* moments = norm.moments[index]
    cdef int64_t group_size = norm.problem.group_size
    cdef int64_t group, channel
    cdef double mean, invstd, gain
    for group in range(norm.problem.y.shape[1] // group_size):
        if moments:
            mean, invstd = moments[group].mean, inverse_deviation(&moments[group], norm.problem.eps)
        else:
            mean = value_or(&input.running_mean, group, 0)
            invstd = 1 / sqrt(value_or(&input.running_var, group, 1) + norm.problem.eps)
        for channel in range(group * group_size, (group + 1) * group_size):
            gain = value_or(&input.scale, channel, 1) * invstd
            set_real(simd, coefficients[<int>MEAN], channel, mean)
            set_real(simd, coefficients[<int>GAIN], channel, gain)
            # What rounding takes off the mean comes back through the bias.
            set_real(simd, coefficients[<int>BIAS], channel, value_or(&input.bias, channel, 0)
                     - (mean - get_real(simd, coefficients[<int>MEAN], channel)) * gain)
        if input.mean.present:
            write_value(&input.mean, group, mean, False)
            write_value(&input.invstd, group, invstd, False)


cdef void update_running(const Normalize* norm, int index) noexcept nogil:
    cdef const NormInput* input = &norm.problem.input[index]
    cdef double kept = norm.problem.momentum
    cdef const Moments* batch
    cdef int64_t channel
    for channel in range(norm.problem.y.shape[1]):
        batch = &norm.moments[index][channel]
        write_value(&input.running_mean, channel,
                    kept * read_value(&input.running_mean, channel) + (1 - kept) * batch.mean, False)
        write_value(&input.running_var, channel, kept * read_value(&input.running_var, channel)
                    + (1 - kept) * variance_of(batch, batch.count - 1), False)


cdef inline void aim_at_y(const Normalize* norm, Row* strip, int64_t first, char* spare) noexcept nogil:
    strip.mask, strip.activation = norm.problem.mask, activation_of(norm.problem)
    aim_strip(&norm.sweep, strip, &norm.y, first, norm.mode, spare)


cdef void normalize_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const Normalize* norm = <const Normalize*>plan
    cdef const NormProblem* problem = norm.problem
    cdef const Sweep* sweep = &norm.sweep
    cdef const Simd* simd = sweep.simd
    # The mask is that of y as stored, so a 16-bit one is rounded before the activation.
    cdef RoundKernel round_as_stored = simd.round[<int>problem.y.kind] if problem.mask else NULL
    cdef char* total = spare_strip(sweep, local, 2)
    cdef char* spare_y = spare_strip(sweep, local, 3)
    cdef Span span = span_of(sweep, task)
    cdef char* tables
    cdef Tally tallies[2]
    cdef Row strip
    cdef int64_t first
    cdef int index, which
    for index in range(problem.inputs):
        tables = local + sweep.spare_bytes + index * sweep.tally_bytes
        begin_tally(&tallies[index], sweep, task, tables, 0)
        for which in range(3):
            add_coefficient(&tallies[index], tables, norm.coefficients[index][which])
    strip.dy = NULL
    first = span.first
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        strip.first_bit, strip.count = first, min(<int64_t>STRIP, span.first + span.length - first)
        strip.residual = NULL
        if problem.z.present:
            strip.residual = read_range(simd, &norm.z, first, strip.count, spare_strip(sweep, local, 1))
        for index in range(problem.inputs - 1, -1, -1):
            strip.x = read_range(simd, &norm.conv[index], first, strip.count, spare_strip(sweep, local, 0))
            strip.out, strip.mode, strip.mask, strip.activation.kind = total, WRITE, NULL, CONVGRAD_ACT_NONE
            if index == 0 and not round_as_stored:
                aim_at_y(norm, &strip, first, spare_y)
            run_strip(&tallies[index], simd.normalize, &strip, first)
            strip.residual = total
        if round_as_stored:
            round_as_stored(total, strip.count)
            strip.x, strip.each, strip.more = total, True, 0
            aim_at_y(norm, &strip, first, spare_y)
            simd.activate(&strip)
        land_strip(sweep, &strip, &norm.y, first, norm.mode, spare_y)
        first += STRIP


cdef void plan_normalize(Normalize* norm, Team* team) noexcept nogil:
    cdef const NormProblem* problem = norm.problem
    cdef Sweep* sweep = &norm.sweep
    cdef int index
    plan_unit_sweep(sweep, problem)
    for index in range(problem.inputs):
        linearize_like_conv(&norm.conv[index], &problem.input[index].x, problem)
    linearize_like_conv(&norm.y, &problem.y, problem)
    if problem.z.present:
        linearize_like_conv(&norm.z, &problem.z, problem)
    norm.mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * norm.y.array.itemsize, False)
    reserve(team, 0, sweep.spare_bytes + problem.inputs * sweep.tally_bytes)


cdef void run_normalize(const Normalize* norm, Team* team) noexcept nogil:
    cdef int index
    run_sweep(&norm.sweep, team, normalize_task, norm)
    if norm.moments[0] and norm.problem.input[0].running_mean.present and not team.cancelled:
        for index in range(norm.problem.inputs):
            update_running(norm, index)
