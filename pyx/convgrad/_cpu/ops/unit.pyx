"""The fused unit going forward: y = relu((conv - mean) * scale * invstd + bias + residual).

The convolution's store takes the statistics, and one more pass writes y and the mask. Inference needs
only the store. The mean is subtracted first, since folding it into the bias would cancel.
"""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport UNIT_INFER, UNIT_TRAIN, Branch
from convgrad._cpu.conv.epilogue cimport Moments, Sink, merge_moments
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_image
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Tally, add_coefficient, aim_strip, begin_tally, land_strip, plan_sweep, run_strip, run_sweep, span_of,
    spare_strip,
)
from convgrad._cpu.kernels.leaves cimport WRITE, Leaves, Mode, RoundLeaf, Row
from convgrad._cpu.runtime.integers cimport carve
from convgrad._cpu.runtime.processor cimport leaves_for, write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, keep_going_at, open_team, reserve
from convgrad._cpu.tensor.linear cimport add_axis, begin_linear, read_range
from convgrad._cpu.tensor.strided cimport Strided, get_real, image_array, is_planar, read_value, set_real, write_value


cdef struct Unit:
    const UnitProblem* problem
    Schedule schedules[2]
    Moments* moments[2]  # [cut][channel]; the first cut ends up with the whole batch's
    char* coefficients[2][3]  # mean, gain, bias
    Sweep sweep
    Linear conv[2]
    Linear z, y
    Mode mode


cdef bint has_planes(const UnitProblem* problem) noexcept nogil:
    cdef Strided conv = image_array(&problem.branch[0].conv, 1)
    return is_planar(&conv)


cdef void plan_unit_sweep(Sweep* sweep, const UnitProblem* problem) noexcept nogil:
    cdef const Image* conv = &problem.branch[0].conv
    cdef int64_t pixels = conv.shape[2] * conv.shape[3] * conv.shape[4]
    cdef int64_t inner = pixels if has_planes(problem) else 1
    plan_sweep(sweep, leaves_for(conv.kind), conv.shape[0] * pixels // inner, conv.shape[1], inner, False)


cdef void linearize_like_conv(Linear* linear, const Image* image, const UnitProblem* problem) noexcept nogil:
    cdef Strided array = image_array(image, 1)
    cdef bint planar = has_planes(problem)
    cdef int axis
    begin_linear(linear, &array)
    for axis in range(5):
        if planar or axis != 1:
            add_axis(linear, image.shape[axis], image.step[axis])
    if not planar:
        add_axis(linear, image.shape[1], image.step[1])


cdef void plan_branch(Unit* unit, int index, Team* team) noexcept nogil:
    cdef const UnitProblem* problem = unit.problem
    cdef const Branch* branch = &problem.branch[index]
    cdef Schedule* schedule = &unit.schedules[index]
    cdef Sink* sink = &schedule.job.sink
    begin_job(&schedule.job, &branch.geometry, &branch.x, &branch.w, NULL, False, problem.direct_only)
    want_image(&schedule.job, &problem.y if problem.mode == UNIT_INFER else &branch.conv, False)
    sink.measures, sink.normalizes = problem.mode == UNIT_TRAIN, problem.mode == UNIT_INFER
    if problem.mode == UNIT_INFER and index == 0:
        # A shortcut runs first, and leaves its result in y.
        sink.relu = problem.relu
        if problem.branches == 2 or problem.z.present:
            sink.residual = image_array(&problem.y if problem.branches == 2 else &problem.z, branch.geometry.groups)
    plan_job(schedule, team)


cdef void set_coefficients(Unit* unit, int index) noexcept nogil:
    cdef const Branch* branch = &unit.problem.branch[index]
    cdef const Leaves* leaves = unit.schedules[index].job.leaves
    cdef char** coefficients = unit.coefficients[index]
    cdef Moments* moments = unit.moments[index]
    cdef int64_t channels = unit.problem.y.shape[1]
    cdef int64_t channel, cut
    cdef double mean, variance, invstd, gain
    cdef Moments* part
    for cut in range(1, unit.schedules[index].image.cuts if moments else 0):
        for channel in range(channels):
            part = &moments[cut * channels + channel]
            merge_moments(&moments[channel], part.count, part.mean, part.squares)
    for channel in range(channels):
        if moments:
            if moments[channel].squares < 0:
                moments[channel].squares = 0
            mean, variance = moments[channel].mean, moments[channel].squares / moments[channel].count
        else:
            mean, variance = read_value(&branch.running_mean, channel), read_value(&branch.running_var, channel)
        invstd = 1 / sqrt(variance + unit.problem.eps)
        gain = read_value(&branch.scale, channel) * invstd
        set_real(leaves, coefficients[0], channel, mean)
        set_real(leaves, coefficients[1], channel, gain)
        # What rounding takes off the mean comes back through the bias.
        set_real(leaves, coefficients[2], channel,
                 read_value(&branch.bias, channel) - (mean - get_real(leaves, coefficients[0], channel)) * gain)
        if branch.mean.present:
            write_value(&branch.mean, channel, mean, False)
            write_value(&branch.invstd, channel, invstd, False)


cdef void update_running(const Unit* unit, int index) noexcept nogil:
    cdef const Branch* branch = &unit.problem.branch[index]
    cdef double kept = unit.problem.momentum
    cdef const Moments* batch
    cdef int64_t channel
    for channel in range(unit.problem.y.shape[1]):
        batch = &unit.moments[index][channel]
        write_value(&branch.running_mean, channel,
                    kept * read_value(&branch.running_mean, channel) + (1 - kept) * batch.mean, False)
        write_value(&branch.running_var, channel, kept * read_value(&branch.running_var, channel)
                    + (1 - kept) * batch.squares / (batch.count - 1), False)


cdef void finish_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const Unit* unit = <const Unit*>plan
    cdef const UnitProblem* problem = unit.problem
    cdef const Sweep* sweep = &unit.sweep
    cdef const Leaves* leaves = sweep.leaves
    cdef RoundLeaf round_as_stored = leaves.round[<int>problem.y.kind]
    cdef char* total = spare_strip(sweep, own, 2)
    cdef char* spare_y = spare_strip(sweep, own, 3)
    cdef Span span = span_of(sweep, piece)
    cdef char* tables
    cdef Tally tallies[2]
    cdef Row strip
    cdef int64_t first
    cdef int index, which
    for index in range(problem.branches):
        tables = own + sweep.spare_bytes + index * sweep.tally_bytes
        begin_tally(&tallies[index], sweep, piece, tables, 0)
        for which in range(3):
            add_coefficient(&tallies[index], tables, unit.coefficients[index][which])
    strip.first_bit = 0
    first = span.first
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        strip.count, strip.other = min(<int64_t>STRIP, span.first + span.length - first), NULL
        if problem.z.present:
            strip.other = read_range(leaves, &unit.z, first, strip.count, spare_strip(sweep, own, 1))
        for index in range(problem.branches - 1, -1, -1):
            strip.x = read_range(leaves, &unit.conv[index], first, strip.count, spare_strip(sweep, own, 0))
            strip.out, strip.mode = total, WRITE
            if index == 0 and not problem.relu:
                aim_strip(sweep, &strip, &unit.y, first, unit.mode, spare_y)
            run_strip(&tallies[index], leaves.normalize, &strip, first)
            strip.other = total
        if problem.relu:
            if round_as_stored:
                round_as_stored(total, strip.count)  # the mask is that of y as stored
            strip.x, strip.mask = total, problem.mask + first // 8
            aim_strip(sweep, &strip, &unit.y, first, unit.mode, spare_y)
            leaves.rectify(&strip)
        land_strip(sweep, &strip, &unit.y, first, unit.mode, spare_y)
        first += STRIP


cdef void plan_finish(Unit* unit, Team* team) noexcept nogil:
    cdef const UnitProblem* problem = unit.problem
    cdef Sweep* sweep = &unit.sweep
    cdef int index
    plan_unit_sweep(sweep, problem)
    for index in range(problem.branches):
        linearize_like_conv(&unit.conv[index], &problem.branch[index].conv, problem)
    linearize_like_conv(&unit.y, &problem.y, problem)
    if problem.z.present:
        linearize_like_conv(&unit.z, &problem.z, problem)
    unit.mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * unit.y.array.itemsize, False)
    reserve(team, 0, sweep.spare_bytes + problem.branches * sweep.tally_bytes)


cdef convgrad_status run_unit(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef int64_t channels = problem.y.shape[1]
    cdef int64_t row_bytes = channels * leaves_for(problem.y.kind).real_bytes
    cdef bint finishes = problem.mode != UNIT_INFER and problem.y.shape[0] > 0
    cdef bint measures = finishes and problem.mode == UNIT_TRAIN
    cdef int64_t coefficients_at[2]
    cdef int64_t moments_at[2]
    cdef int index, which
    cdef Unit unit
    cdef Team team
    if problem.mode == UNIT_INFER and problem.y.shape[0] == 0:
        return CONVGRAD_OK
    unit.problem = problem
    form_team(&team, context)
    for index in range(problem.branches):
        plan_branch(&unit, index, &team)
        coefficients_at[index] = carve(&team.kept_bytes, 3 * row_bytes)
        moments_at[index] = carve(
            &team.kept_bytes, unit.schedules[index].image.cuts * channels * sizeof(Moments) if measures else 0)
    if finishes:
        plan_finish(&unit, &team)
    if not open_team(&team):
        return team.status

    for index in range(problem.branches - 1, -1, -1):
        unit.moments[index] = <Moments*>(team.kept + moments_at[index]) if measures else NULL
        for which in range(3):
            unit.coefficients[index][which] = team.kept + coefficients_at[index] + which * row_bytes
            unit.schedules[index].job.sink.coefficients[which] = unit.coefficients[index][which]
        if not measures:
            set_coefficients(&unit, index)
        run_job(&unit.schedules[index], &team, unit.moments[index])
        if measures:
            set_coefficients(&unit, index)
    if finishes:
        run_sweep(&unit.sweep, &team, finish_piece, &unit)
    for index in range(problem.branches if measures and not team.cancelled else 0):
        update_running(&unit, index)
    return close_team(&team)
