"""Batch normalisation going backward. With g = dy where the mask is set, d = conv - mean and n values per channel:

    dz = g      dbias = sum(g)      dscale = invstd * sum(g * d)
    dconv = scale * invstd * (g - sum(g) / n - d * invstd^2 * sum(g * d) / n),  or just the first term if frozen

One pass takes the sums and writes dz. dconv is never stored: it is formed whenever a block of it is packed.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad._core.problem cimport UNIT_TRAIN, Branch
from convgrad._cpu.elementwise.normalize cimport linearize_like_conv, plan_unit_sweep
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Tally, add_coefficient, aim_strip, begin_tally, end_tally, land_strip, run_strip, run_sweep, span_of,
    spare_strip,
)
from convgrad._cpu.kernels.leaves cimport RELU, Leaves, Row
from convgrad._cpu.runtime.processor cimport write_mode
from convgrad._cpu.runtime.team cimport keep_going_at, reserve
from convgrad._cpu.tensor.linear cimport read_range
from convgrad._cpu.tensor.strided cimport image_array, read_value, set_real, write_value


cdef inline double* partial_sums(const NormalizeGrad* task, const Team* team, int index, int64_t cut) noexcept nogil:
    # [g, g * d, d][channel]
    return <double*>team.shared + (index * task.sweep.cuts + cut) * 3 * task.sweep.channels


cdef void sum_piece(const void* plan, Team* team, int64_t piece, char* own, int thread) noexcept nogil:
    cdef const NormalizeGrad* task = <const NormalizeGrad*>plan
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
                leaves.activations[RELU].backward(&strip)  # with no mask it copies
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


cdef void use_sums(const NormalizeGrad* task, const Team* team, int index) noexcept nogil:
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
    if task.needs_sums[index]:
        for cut in range(1, sweep.cuts):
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


cdef void plan_normalize_grad(NormalizeGrad* task, const UnitProblem* problem, Team* team) noexcept nogil:
    cdef Sweep* sweep = &task.sweep
    cdef const Branch* branch
    cdef NormGrad* norm
    cdef int index
    task.problem, task.needs_sums[1] = problem, False
    plan_unit_sweep(sweep, problem)
    for index in range(problem.branches):
        branch, norm = &problem.branch[index], &task.norms[index]
        norm.conv, norm.channels = image_array(&branch.conv, branch.geometry.groups), branch.geometry.out_channels
        norm.mask, norm.frozen = problem.mask, problem.mode != UNIT_TRAIN
        task.needs_sums[index] = (branch.dscale.present or branch.dbias.present
                                  or (not norm.frozen and (branch.dx.present or branch.dw.present)))
        linearize_like_conv(&task.conv[index], &branch.conv, problem)
    linearize_like_conv(&task.dy, &problem.y, problem)
    if problem.dz.present:
        linearize_like_conv(&task.dz, &problem.dz, problem)
    task.mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * task.dy.array.itemsize,
                           problem.accumulate)
    team.kept_bytes = problem.branches * 4 * sweep.channels * sweep.leaves.real_bytes
    reserve(team, problem.branches * sweep.cuts * 3 * sweep.channels * sizeof(double),
            sweep.spare_bytes + problem.branches * sweep.tally_bytes)


cdef void run_normalize_grad(NormalizeGrad* task, Team* team) noexcept nogil:
    cdef const UnitProblem* problem = task.problem
    cdef const Sweep* sweep = &task.sweep
    cdef int64_t row_bytes = sweep.channels * sweep.leaves.real_bytes
    cdef int64_t channel
    cdef int index, which
    for index in range(problem.branches):
        for which in range(4):
            task.norms[index].coefficients[which] = team.kept + (4 * index + which) * row_bytes
        for channel in range(sweep.channels):
            set_real(sweep.leaves, task.norms[index].coefficients[0], channel,
                     read_value(&problem.branch[index].mean, channel))
    if problem.dz.present or task.needs_sums[0] or task.needs_sums[1]:
        run_sweep(sweep, team, sum_piece, task)
    for index in range(problem.branches):
        use_sums(task, team, index)
