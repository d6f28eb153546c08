"""The fused unit going backward. With g = dy where the mask is set, d = conv - mean and n values per channel:

    dz = g      dbias = sum(g)      dscale = invstd * sum(g * d)
    dconv = scale * invstd * (g - sum(g) / n - d * invstd^2 * sum(g * d) / n),  or just the first term if frozen

One pass takes the sums and writes dz. dconv is never stored: it is formed whenever a block of it is packed.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad._core.problem cimport UNIT_TRAIN, Branch
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Sweep, Tally, add_coefficient, aim_strip, begin_tally, end_tally, land_strip, run_strip, run_sweep,
    span_of, spare_strip,
)
from convgrad._cpu.kernels.leaves cimport Leaves, Mode, Row
from convgrad._cpu.ops.unit cimport linearize_like_conv, plan_unit_sweep
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, keep_going_at, open_team, reserve
from convgrad._cpu.tensor.linear cimport Linear, read_range
from convgrad._cpu.tensor.prologue cimport NormGrad
from convgrad._cpu.tensor.strided cimport image_array, read_value, set_real, write_value


cdef struct UnitGrad:
    const UnitProblem* problem
    Schedule schedules[2]
    NormGrad norms[2]
    bint needs_sums[2]
    Sweep sweep
    Linear conv[2]
    Linear dy, dz
    Mode mode


cdef inline double* partial_sums(const UnitGrad* task, const Team* team, int index, int64_t cut) noexcept nogil:
    # [g, g * d, d][channel]
    return <double*>team.shared + (index * task.sweep.cuts + cut) * 3 * task.sweep.channels


cdef void plan_branch(UnitGrad* task, int index, Team* team) noexcept nogil:
    cdef const UnitProblem* problem = task.problem
    cdef const Branch* branch = &problem.branch[index]
    cdef Schedule* schedule = &task.schedules[index]
    cdef NormGrad* norm = &task.norms[index]
    norm.conv, norm.channels = image_array(&branch.conv, branch.geometry.groups), branch.geometry.out_channels
    norm.mask, norm.frozen = problem.mask, problem.mode != UNIT_TRAIN
    begin_job(&schedule.job, &branch.geometry, &branch.x, &branch.w, &problem.y, True, problem.direct_only)
    schedule.job.dy.norm, schedule.job.accumulate = norm, problem.accumulate
    if branch.dx.present:
        want_image(&schedule.job, &branch.dx, problem.accumulate)
    if branch.dw.present:
        want_dw(&schedule.job, &branch.dw)
    plan_job(schedule, team)
    task.needs_sums[index] = (branch.dscale.present or branch.dbias.present
                              or (not norm.frozen and (branch.dx.present or branch.dw.present)))
    linearize_like_conv(&task.conv[index], &branch.conv, problem)


cdef void sum_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const UnitGrad* task = <const UnitGrad*>plan
    cdef const UnitProblem* problem = task.problem
    cdef const Sweep* sweep = &task.sweep
    cdef const Leaves* leaves = sweep.leaves
    cdef char* spare_dz = spare_strip(sweep, own, 2)
    cdef Span span = span_of(sweep, piece)
    cdef char* tables
    cdef Tally tallies[2]
    cdef Row strip
    cdef int64_t first
    cdef int index, which
    for index in range(problem.branches):
        tables = own + sweep.spare_bytes + index * sweep.tally_bytes
        begin_tally(&tallies[index], sweep, piece, tables, 3)
        add_coefficient(&tallies[index], tables, task.norms[index].coefficients[0])
    strip.mask, strip.out = problem.mask, NULL
    first = span.first
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        strip.first_bit, strip.count = first, min(<int64_t>STRIP, span.first + span.length - first)
        strip.other = read_range(leaves, &task.dy, first, strip.count, spare_strip(sweep, own, 1))
        if problem.dz.present:  # there is then one branch
            aim_strip(sweep, &strip, &task.dz, first, task.mode, spare_dz)
            if not task.needs_sums[0]:
                leaves.gate(&strip)
        for index in range(problem.branches):
            if task.needs_sums[index]:
                strip.x = read_range(leaves, &task.conv[index], first, strip.count, spare_strip(sweep, own, 0))
                run_strip(&tallies[index], leaves.norm_sums, &strip, first)
        land_strip(sweep, &strip, &task.dz, first, task.mode, spare_dz)
        first += STRIP
    for index in range(problem.branches):
        end_tally(&tallies[index])
        for which in range(3):
            memcpy(partial_sums(task, team, index, piece) + which * sweep.channels, tallies[index].totals[which],
                   sweep.channels * sizeof(double))


cdef void use_sums(const UnitGrad* task, const Team* team, int index) noexcept nogil:
    # Writes dscale and dbias, and the coefficients that form dconv.
    cdef const Branch* branch = &task.problem.branch[index]
    cdef const NormGrad* norm = &task.norms[index]
    cdef const Sweep* sweep = &task.sweep
    cdef int64_t channels = sweep.channels
    cdef double count = max(sweep.outer * sweep.inner, 1)
    cdef double* sums = partial_sums(task, team, index, 0)
    cdef const double* part
    cdef double invstd, gain, drift, total, moment, slope
    cdef int64_t cut, channel
    for cut in range(1, sweep.cuts if task.needs_sums[index] else 0):
        part = partial_sums(task, team, index, cut)
        for channel in range(3 * channels):
            sums[channel] += part[channel]
    for channel in range(channels):
        invstd = read_value(&branch.invstd, channel)
        gain = read_value(&branch.scale, channel) * invstd
        total = moment = drift = 0
        if task.needs_sums[index]:
            # The mean of d is what rounding took off the saved mean.
            drift = 0 if norm.frozen else sums[2 * channels + channel] / count
            total = sums[channel]
            moment = sums[channels + channel] if norm.frozen else sums[channels + channel] - drift * total
        slope = -gain * invstd * invstd * moment / count
        set_real(sweep.leaves, norm.coefficients[1], channel, gain)
        set_real(sweep.leaves, norm.coefficients[2], channel, slope)
        set_real(sweep.leaves, norm.coefficients[3], channel, -gain * total / count - slope * drift)
        if branch.dscale.present:
            write_value(&branch.dscale, channel, invstd * moment if sweep.outer else 0, task.problem.accumulate)
        if branch.dbias.present:
            write_value(&branch.dbias, channel, total, task.problem.accumulate)


cdef convgrad_status run_unit_grad(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef UnitGrad task
    cdef Sweep* sweep = &task.sweep
    cdef Team team
    cdef bint sweeps = problem.dz.present
    cdef int64_t channel
    cdef int index, which
    task.problem = problem
    form_team(&team, context)
    plan_unit_sweep(sweep, problem)
    for index in range(problem.branches):
        plan_branch(&task, index, &team)
        sweeps |= task.needs_sums[index]
    linearize_like_conv(&task.dy, &problem.y, problem)
    if problem.dz.present:
        linearize_like_conv(&task.dz, &problem.dz, problem)
    task.mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * task.dy.array.itemsize,
                           problem.accumulate)
    cdef int64_t row_bytes = sweep.channels * sweep.leaves.real_bytes
    team.kept_bytes = problem.branches * 4 * row_bytes
    reserve(&team, problem.branches * sweep.cuts * 3 * sweep.channels * sizeof(double),
            sweep.spare_bytes + problem.branches * sweep.tally_bytes)
    if not open_team(&team):
        return team.status

    for index in range(problem.branches):
        for which in range(4):
            task.norms[index].coefficients[which] = team.kept + (4 * index + which) * row_bytes
        for channel in range(sweep.channels):
            set_real(sweep.leaves, task.norms[index].coefficients[0], channel,
                     read_value(&problem.branch[index].mean, channel))
    if sweeps:
        run_sweep(sweep, &team, sum_piece, &task)
    for index in range(problem.branches):
        use_sums(&task, &team, index)
    for index in range(problem.branches):
        run_job(&task.schedules[index], &team, NULL)
    return close_team(&team)
