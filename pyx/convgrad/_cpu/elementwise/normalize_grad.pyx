"""Normalisation going backward. With g = dy * activation', d = conv - mean and gain = scale * invstd:

    dz = g      dbias = sum(g)      dscale = invstd * sum(g * d)
    dconv = gain * g - average(gain * g) - d * invstd^2 * average(gain * g * d),  or just the first term if frozen

The sums are over a channel, and the averages over all that shares its statistics. One pass takes the sums and writes
dz. A unit's dconv is never stored: it is formed whenever a block of it is packed.
"""

from libc.math cimport frexp, isfinite, ldexp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad.capi cimport CONVGRAD_ACT_NONE
from convgrad._core.problem cimport UNIT_TRAIN, Branch, is_curve
from convgrad._cpu.elementwise.normalize cimport activation_of, linearize_like_conv, plan_unit_sweep, value_or
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Tally, add_coefficient, aim_strip, begin_tally, end_tally, land_strip, run_strip, run_sweep, span_of,
    spare_strip,
)
from convgrad._cpu.kernels.simd cimport BIAS, COEFFICIENTS, GAIN, MEAN, OFFSET, RESCALE, TILT, WRITE, Leaves, Row
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport read_range
from convgrad._cpu.tensor.strided cimport image_array, read_value, real_kind, set_real, write_value


cdef inline double rescale_for(double invstd) noexcept nogil:
    # A power of 2, and so exact, that brings extreme deviations near to 1. The leaves take d times this.
    cdef int exponent
    if 1e-6 < invstd < 1e6 or not isfinite(invstd):
        return 1
    frexp(invstd, &exponent)
    return ldexp(0.5, exponent)


cdef inline double* partial_sums(const NormalizeGrad* task, const Team* team, int index, int64_t cut) noexcept nogil:
    # [g, g * d, d][channel]
    return <double*>team.shared + (index * task.sweep.cuts + cut) * 3 * task.sweep.channels


cdef void begin_branch(const NormalizeGrad* task, int index, Tally* tally, int64_t piece, char* own, int coefficients,
                       int sums) noexcept nogil:
    cdef char* tables = own + task.sweep.spare_bytes + index * task.sweep.tally_bytes
    cdef int which
    begin_tally(tally, &task.sweep, piece, tables, sums)
    for which in range(coefficients):
        add_coefficient(tally, tables, task.norms[index].coefficients[which])


cdef void read_strip(const NormalizeGrad* task, Row* strip, int64_t first, const Span* span, char* own,
                     bint has_passed) noexcept nogil:
    cdef const Sweep* sweep = &task.sweep
    strip.first_bit, strip.count = first, min(<int64_t>STRIP, span.first + span.length - first)
    strip.dy = read_range(sweep.leaves, &task.passed if has_passed else &task.dy, first, strip.count,
                          spare_strip(sweep, own, 1))
    strip.residual = strip.out = NULL
    strip.mask, strip.activation = task.problem.mask, activation_of(task.problem)
    if has_passed:
        strip.activation.kind = CONVGRAD_ACT_NONE
    elif task.problem.z.present:
        strip.residual = read_range(sweep.leaves, &task.z, first, strip.count, spare_strip(sweep, own, 3))


cdef const char* normalize_sibling(const NormalizeGrad* task, int index, Tally* tally, const Row* strip,
                                   char* own) noexcept nogil:
    cdef const Sweep* sweep = &task.sweep
    cdef Row row = strip[0]
    cdef int sums = tally.sum_count
    row.out, row.residual, row.mode, row.activation.kind = spare_strip(sweep, own, 3), NULL, WRITE, CONVGRAD_ACT_NONE
    row.x = read_range(sweep.leaves, &task.conv[index], row.first_bit, row.count, row.out)
    tally.sum_count = 0
    run_strip(tally, sweep.leaves.normalize, &row, row.first_bit)
    tally.sum_count = sums
    return row.out


cdef void sum_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const NormalizeGrad* task = <const NormalizeGrad*>plan
    cdef const UnitProblem* problem = task.problem
    cdef const Sweep* sweep = &task.sweep
    cdef const Leaves* leaves = sweep.leaves
    cdef char* spare_dz = spare_strip(sweep, own, 2)
    cdef Span span = span_of(sweep, piece)
    cdef int64_t first = span.first
    cdef Tally tallies[2]
    cdef Row strip
    cdef int index, which
    for index in range(problem.branches):
        begin_branch(task, index, &tallies[index], piece, own, TILT, 3)
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        read_strip(task, &strip, first, &span, own, False)
        if task.passed.array.data:  # there is then one branch
            aim_strip(sweep, &strip, &task.passed, first, task.passed_mode, spare_dz)
            if not task.needs_sums[0]:
                strip.each, strip.more = True, 0
                leaves.gate(&strip)  # with no mask it copies
        for index in range(problem.branches):
            if task.needs_sums[index]:
                if task.norms[index].sibling:
                    strip.residual = normalize_sibling(task, 1 - index, &tallies[1 - index], &strip, own)
                strip.x = read_range(leaves, &task.conv[index], first, strip.count, spare_strip(sweep, own, 0))
                run_strip(&tallies[index], leaves.norm_sums, &strip, first)
        land_strip(sweep, &strip, &task.passed, first, task.passed_mode, spare_dz)
        first += STRIP
    for index in range(problem.branches):
        end_tally(&tallies[index])
        for which in range(3):
            memcpy(partial_sums(task, team, index, piece) + which * sweep.channels, tallies[index].totals[which],
                   sweep.channels * sizeof(double))


cdef void use_sums(const NormalizeGrad* task, const Team* team, int index) noexcept nogil:
    # Writes dscale and dbias, and the remaining coefficients of dconv.
    cdef const Branch* branch = &task.problem.branch[index]
    cdef const NormGrad* norm = &task.norms[index]
    cdef const Sweep* sweep = &task.sweep
    cdef int64_t channels = sweep.channels
    cdef int64_t members = task.problem.members
    cdef double share = 1.0 / max(sweep.outer * sweep.inner * members, 1)
    cdef double* sums = partial_sums(task, team, index, 0)
    cdef const double* part
    cdef double invstd, rescaled_invstd, gain, drift, moment, gained, gained_moment, tilt
    cdef int64_t cut, group, channel
    for cut in range(1, sweep.cuts):
        part = partial_sums(task, team, index, cut)
        for channel in range(3 * channels):
            sums[channel] += part[channel]
    for group in range(channels // members):
        invstd = read_value(&branch.invstd, group)
        rescaled_invstd = invstd / rescale_for(invstd)  # goes with the leaves' d
        drift = gained = gained_moment = 0
        for channel in range(group * members, (group + 1) * members):
            drift += sums[2 * channels + channel] * share  # what rounding took off the saved mean
        for channel in range(group * members, (group + 1) * members):
            moment = sums[channels + channel] if norm.frozen else sums[channels + channel] - drift * sums[channel]
            gain = value_or(&branch.scale, channel, 1) * invstd
            gained += gain * sums[channel]
            gained_moment += gain * moment
            if branch.dscale.present:
                write_value(&branch.dscale, channel, rescaled_invstd * moment if sweep.outer else 0,
                            task.adds_to_parameters)
            if branch.dbias.present:
                write_value(&branch.dbias, channel, sums[channel], task.adds_to_parameters)
        tilt = -rescaled_invstd * rescaled_invstd * gained_moment * share
        for channel in range(group * members, (group + 1) * members):
            set_real(sweep.leaves, norm.coefficients[<int>TILT], channel, tilt)
            set_real(sweep.leaves, norm.coefficients[<int>OFFSET], channel, -gained * share - tilt * drift)


cdef void plan_branch(NormalizeGrad* task, int index) noexcept nogil:
    cdef const UnitProblem* problem = task.problem
    cdef const Branch* branch = &problem.branch[index]
    cdef NormGrad* norm = &task.norms[index]
    cdef bint curved = is_curve(problem.activation)
    norm.conv, norm.channels = image_array(&branch.conv, branch.geometry.groups), branch.geometry.out_channels
    norm.mask, norm.frozen, norm.activation = problem.mask, problem.mode != UNIT_TRAIN, activation_of(problem)
    norm.sibling = &task.norms[1 - index] if curved and problem.branches == 2 else NULL
    norm.residual = image_array(&problem.branch[1 - index].conv if norm.sibling else &problem.z, branch.geometry.groups)
    task.needs_sums[index] = (branch.dscale.present or branch.dbias.present or (curved and problem.dz.present)
                              or (not norm.frozen and (branch.dx.present or branch.dw.present)))
    linearize_like_conv(&task.conv[index], &branch.conv, problem)


cdef void plan_normalize_grad(NormalizeGrad* task, const UnitProblem* problem, Team* team) noexcept nogil:
    cdef Sweep* sweep = &task.sweep
    cdef int index
    task.problem, task.needs_sums[1], task.adds_to_parameters = problem, False, problem.accumulate
    plan_unit_sweep(sweep, problem)
    for index in range(problem.branches):
        plan_branch(task, index)
    linearize_like_conv(&task.dy, &problem.y, problem)
    if problem.z.present:
        linearize_like_conv(&task.z, &problem.z, problem)
    linearize_like_conv(&task.passed, &problem.dz, problem)
    task.passed_mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * task.dy.array.itemsize,
                                  problem.accumulate)
    team.kept_bytes = problem.branches * COEFFICIENTS * sweep.channels * sweep.leaves.real_bytes
    reserve(team, problem.branches * sweep.cuts * 3 * sweep.channels * sizeof(double),
            sweep.spare_bytes + problem.branches * sweep.tally_bytes)


cdef void recall_coefficients(NormalizeGrad* task, int index, char* memory) noexcept nogil:
    # Those of the forward pass, but for what rounding took off the mean.
    cdef const Branch* branch = &task.problem.branch[index]
    cdef const Leaves* leaves = task.sweep.leaves
    cdef char** coefficients = task.norms[index].coefficients
    cdef int64_t members = task.problem.members
    cdef int64_t group, channel
    cdef double mean, invstd
    cdef int which
    for which in range(COEFFICIENTS):
        coefficients[which] = memory + (index * COEFFICIENTS + which) * task.sweep.channels * leaves.real_bytes
    for group in range(task.sweep.channels // members):
        mean, invstd = read_value(&branch.mean, group), read_value(&branch.invstd, group)
        for channel in range(group * members, (group + 1) * members):
            set_real(leaves, coefficients[<int>MEAN], channel, mean)
            set_real(leaves, coefficients[<int>GAIN], channel, value_or(&branch.scale, channel, 1) * invstd)
            set_real(leaves, coefficients[<int>BIAS], channel, value_or(&branch.bias, channel, 0))
            set_real(leaves, coefficients[<int>RESCALE], channel, rescale_for(invstd))


cdef void run_normalize_grad(NormalizeGrad* task, Team* team) noexcept nogil:
    cdef const UnitProblem* problem = task.problem
    cdef int index
    for index in range(problem.branches):
        recall_coefficients(task, index, team.kept)
    if problem.dz.present or task.needs_sums[0] or task.needs_sums[1]:
        run_sweep(&task.sweep, team, sum_piece, task)
    for index in range(problem.branches):
        if task.needs_sums[index]:
            use_sums(task, team, index)


cdef void dx_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const NormalizeGrad* task = <const NormalizeGrad*>plan
    cdef const Sweep* sweep = &task.sweep
    cdef char* spare_dx = spare_strip(sweep, own, 2)
    cdef Span span = span_of(sweep, piece)
    cdef int64_t first = span.first
    cdef Tally tally
    cdef Row strip
    begin_branch(task, 0, &tally, piece, own, TILT if task.norms[0].frozen else COEFFICIENTS, 0)
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        read_strip(task, &strip, first, &span, own, task.rereads)
        strip.x = read_range(sweep.leaves, &task.conv[0], first, strip.count, spare_strip(sweep, own, 0))
        aim_strip(sweep, &strip, &task.dx, first, task.mode, spare_dx)
        run_strip(&tally, sweep.leaves.norm_grad, &strip, first)
        land_strip(sweep, &strip, &task.dx, first, task.mode, spare_dx)
        first += STRIP


cdef void plan_dx(NormalizeGrad* task, Mode mode) noexcept nogil:
    # A curve's derivative costs more than a store and a load, so g is kept wherever it can be without rounding.
    cdef const UnitProblem* problem = task.problem
    linearize_like_conv(&task.dx, &problem.branch[0].dx, problem)
    task.mode = task.passed_mode = mode
    task.rereads = (is_curve(problem.activation) and task.needs_sums[0] and problem.branch[0].dx.present
                    and problem.y.kind == real_kind(task.sweep.leaves) and not problem.accumulate)
    if task.rereads and not problem.dz.present:
        task.passed, task.mode, task.passed_mode = task.dx, WRITE, WRITE


cdef void write_dx(NormalizeGrad* task, Team* team) noexcept nogil:
    run_sweep(&task.sweep, team, dx_piece, task)
