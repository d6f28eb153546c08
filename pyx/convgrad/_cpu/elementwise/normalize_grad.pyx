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
from convgrad._core.problem cimport NORM_TRAIN, NormInput, is_smooth
from convgrad._cpu.elementwise.normalize cimport activation_of, linearize_like_conv, plan_unit_sweep, value_or
from convgrad._cpu.elementwise.sweep cimport (
    STRIP, Span, Tally, add_coefficient, aim_strip, begin_tally, end_tally, land_strip, run_strip, run_sweep, span_of,
    spare_strip,
)
from convgrad._cpu.kernels.simd cimport BIAS, COEFFICIENTS, GAIN, MEAN, OFFSET, RESCALE, TILT, WRITE, Row, Simd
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


cdef inline double* partial_sums(const NormalizeGrad* args, const Team* team, int index, int64_t split) noexcept nogil:
    # [g, g * d, d][channel]
    return <double*>team.shared + (index * args.sweep.splits + split) * 3 * args.sweep.channels


cdef void begin_branch(const NormalizeGrad* args, int index, Tally* tally, int64_t task, char* local, int coefficients,
                       int sums) noexcept nogil:
    cdef char* tables = local + args.sweep.spare_bytes + index * args.sweep.tally_bytes
    cdef int which
    begin_tally(tally, &args.sweep, task, tables, sums)
    for which in range(coefficients):
        add_coefficient(tally, tables, args.norms[index].coefficients[which])


cdef void read_strip(const NormalizeGrad* args, Row* strip, int64_t first, const Span* span, char* local,
                     bint has_passed) noexcept nogil:
    cdef const Sweep* sweep = &args.sweep
    strip.first_bit, strip.count = first, min(<int64_t>STRIP, span.first + span.length - first)
    strip.dy = read_range(sweep.simd, &args.passed if has_passed else &args.dy, first, strip.count,
                          spare_strip(sweep, local, 1))
    strip.residual = strip.out = NULL
    strip.mask, strip.activation = args.problem.mask, activation_of(args.problem)
    if has_passed:
        strip.activation.kind = CONVGRAD_ACT_NONE
    elif args.problem.z.present:
        strip.residual = read_range(sweep.simd, &args.z, first, strip.count, spare_strip(sweep, local, 3))


cdef const char* normalize_sibling(const NormalizeGrad* args, int index, Tally* tally, const Row* strip,
                                   char* local) noexcept nogil:
    cdef const Sweep* sweep = &args.sweep
    cdef Row row = strip[0]
    cdef int sums = tally.sum_count
    row.out, row.residual, row.mode, row.activation.kind = spare_strip(sweep, local, 3), NULL, WRITE, CONVGRAD_ACT_NONE
    row.x = read_range(sweep.simd, &args.conv[index], row.first_bit, row.count, row.out)
    tally.sum_count = 0
    run_strip(tally, sweep.simd.normalize, &row, row.first_bit)
    tally.sum_count = sums
    return row.out


cdef void sum_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const NormalizeGrad* args = <const NormalizeGrad*>plan
    cdef const NormProblem* problem = args.problem
    cdef const Sweep* sweep = &args.sweep
    cdef const Simd* simd = sweep.simd
    cdef char* spare_dz = spare_strip(sweep, local, 2)
    cdef Span span = span_of(sweep, task)
    cdef int64_t first = span.first
    cdef Tally tallies[2]
    cdef Row strip
    cdef int index, which
    for index in range(problem.inputs):
        begin_branch(args, index, &tallies[index], task, local, TILT, 3)
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        read_strip(args, &strip, first, &span, local, False)
        if args.passed.array.data:  # there is then one branch
            aim_strip(sweep, &strip, &args.passed, first, args.passed_mode, spare_dz)
            if not args.needs_sums[0]:
                strip.each, strip.more = True, 0
                simd.gate(&strip)  # with no mask it copies
        for index in range(problem.inputs):
            if args.needs_sums[index]:
                if args.norms[index].sibling:
                    strip.residual = normalize_sibling(args, 1 - index, &tallies[1 - index], &strip, local)
                strip.x = read_range(simd, &args.conv[index], first, strip.count, spare_strip(sweep, local, 0))
                run_strip(&tallies[index], simd.norm_sums, &strip, first)
        land_strip(sweep, &strip, &args.passed, first, args.passed_mode, spare_dz)
        first += STRIP
    for index in range(problem.inputs):
        end_tally(&tallies[index])
        for which in range(3):
            memcpy(partial_sums(args, team, index, task) + which * sweep.channels, tallies[index].totals[which],
                   sweep.channels * sizeof(double))


cdef void use_sums(const NormalizeGrad* args, const Team* team, int index) noexcept nogil:
    # Writes dscale and dbias, and the remaining coefficients of dconv.
    cdef const NormInput* input = &args.problem.input[index]
    cdef const NormGrad* norm = &args.norms[index]
    cdef const Sweep* sweep = &args.sweep
    cdef int64_t channels = sweep.channels
    cdef int64_t group_size = args.problem.group_size
    cdef double share = 1.0 / max(sweep.outer * sweep.inner * group_size, 1)
    cdef double* sums = partial_sums(args, team, index, 0)
    cdef const double* part
    cdef double invstd, rescaled_invstd, gain, drift, moment, gained, gained_moment, tilt
    cdef int64_t split, group, channel
    for split in range(1, sweep.splits):
        part = partial_sums(args, team, index, split)
        for channel in range(3 * channels):
            sums[channel] += part[channel]
    for group in range(channels // group_size):
        invstd = read_value(&input.invstd, group)
        rescaled_invstd = invstd / rescale_for(invstd)  # goes with the leaves' d
        drift = gained = gained_moment = 0
        for channel in range(group * group_size, (group + 1) * group_size):
            drift += sums[2 * channels + channel] * share  # what rounding took off the saved mean
        for channel in range(group * group_size, (group + 1) * group_size):
            moment = sums[channels + channel] if norm.frozen else sums[channels + channel] - drift * sums[channel]
            gain = value_or(&input.scale, channel, 1) * invstd
            gained += gain * sums[channel]
            gained_moment += gain * moment
            if input.dscale.present:
                write_value(&input.dscale, channel, rescaled_invstd * moment if sweep.outer else 0,
                            args.adds_to_parameters)
            if input.dbias.present:
                write_value(&input.dbias, channel, sums[channel], args.adds_to_parameters)
        tilt = -rescaled_invstd * rescaled_invstd * gained_moment * share
        for channel in range(group * group_size, (group + 1) * group_size):
            set_real(sweep.simd, norm.coefficients[<int>TILT], channel, tilt)
            set_real(sweep.simd, norm.coefficients[<int>OFFSET], channel, -gained * share - tilt * drift)


cdef void plan_input(NormalizeGrad* args, int index, int64_t groups) noexcept nogil:
    cdef const NormProblem* problem = args.problem
    cdef const NormInput* input = &problem.input[index]
    cdef NormGrad* norm = &args.norms[index]
    cdef bint curved = is_smooth(problem.activation)
    norm.conv, norm.channels = image_array(&input.x, groups), input.x.shape[1] // groups
    norm.mask, norm.frozen, norm.activation = problem.mask, problem.mode != NORM_TRAIN, activation_of(problem)
    norm.sibling = &args.norms[1 - index] if curved and problem.inputs == 2 else NULL
    norm.residual = image_array(&problem.input[1 - index].x if norm.sibling else &problem.z, groups)
    args.needs_sums[index] = (input.dscale.present or input.dbias.present or (curved and problem.dz.present)
                              or (not norm.frozen and input.needs_dx))
    linearize_like_conv(&args.conv[index], &input.x, problem)


cdef void plan_normalize_grad(NormalizeGrad* args, const NormProblem* problem, const UnitConv* convs,
                              Team* team) noexcept nogil:
    cdef Sweep* sweep = &args.sweep
    cdef int index
    args.problem, args.needs_sums[1], args.adds_to_parameters = problem, False, problem.accumulate
    plan_unit_sweep(sweep, problem)
    for index in range(problem.inputs):
        plan_input(args, index, convs[index].geometry.groups if convs else 1)
    linearize_like_conv(&args.dy, &problem.y, problem)
    if problem.z.present:
        linearize_like_conv(&args.z, &problem.z, problem)
    linearize_like_conv(&args.passed, &problem.dz, problem)
    args.passed_mode = write_mode(<double>sweep.outer * sweep.channels * sweep.inner * args.dy.array.itemsize,
                                  problem.accumulate)
    team.kept_bytes = problem.inputs * COEFFICIENTS * sweep.channels * sweep.simd.real_bytes
    reserve(team, problem.inputs * sweep.splits * 3 * sweep.channels * sizeof(double),
            sweep.spare_bytes + problem.inputs * sweep.tally_bytes)


cdef void recall_coefficients(NormalizeGrad* args, int index, char* memory) noexcept nogil:
    # Those of the forward pass, but for what rounding took off the mean.
    cdef const NormInput* input = &args.problem.input[index]
    cdef const Simd* simd = args.sweep.simd
    cdef char** coefficients = args.norms[index].coefficients
    cdef int64_t group_size = args.problem.group_size
    cdef int64_t group, channel
    cdef double mean, invstd
    cdef int which
    for which in range(COEFFICIENTS):
        coefficients[which] = memory + (index * COEFFICIENTS + which) * args.sweep.channels * simd.real_bytes
    for group in range(args.sweep.channels // group_size):
        mean, invstd = read_value(&input.mean, group), read_value(&input.invstd, group)
        for channel in range(group * group_size, (group + 1) * group_size):
            set_real(simd, coefficients[<int>MEAN], channel, mean)
            set_real(simd, coefficients[<int>GAIN], channel, value_or(&input.scale, channel, 1) * invstd)
            set_real(simd, coefficients[<int>BIAS], channel, value_or(&input.bias, channel, 0))
            set_real(simd, coefficients[<int>RESCALE], channel, rescale_for(invstd))


cdef void run_normalize_grad(NormalizeGrad* args, Team* team) noexcept nogil:
    cdef const NormProblem* problem = args.problem
    cdef int index
    for index in range(problem.inputs):
        recall_coefficients(args, index, team.kept)
    if problem.dz.present or args.needs_sums[0] or args.needs_sums[1]:
        run_sweep(&args.sweep, team, sum_task, args)
    for index in range(problem.inputs):
        if args.needs_sums[index]:
            use_sums(args, team, index)


cdef void dx_task(const void* plan, Team* team, int64_t task, char* local, int thread) noexcept nogil:
    cdef const NormalizeGrad* args = <const NormalizeGrad*>plan
    cdef const Sweep* sweep = &args.sweep
    cdef char* spare_dx = spare_strip(sweep, local, 2)
    cdef Span span = span_of(sweep, task)
    cdef int64_t first = span.first
    cdef Tally tally
    cdef Row strip
    begin_branch(args, 0, &tally, task, local, TILT if args.norms[0].frozen else COEFFICIENTS, 0)
    while first < span.first + span.length and keep_going_at(team, thread, first // STRIP):
        read_strip(args, &strip, first, &span, local, args.rereads)
        strip.x = read_range(sweep.simd, &args.conv[0], first, strip.count, spare_strip(sweep, local, 0))
        aim_strip(sweep, &strip, &args.dx, first, args.mode, spare_dx)
        run_strip(&tally, sweep.simd.norm_grad, &strip, first)
        land_strip(sweep, &strip, &args.dx, first, args.mode, spare_dx)
        first += STRIP


cdef void plan_dx(NormalizeGrad* args, Mode mode) noexcept nogil:
    # A curve's derivative costs more than a store and a load, so g is kept wherever it can be without rounding.
    cdef const NormProblem* problem = args.problem
    linearize_like_conv(&args.dx, &problem.input[0].dx, problem)
    args.mode = args.passed_mode = mode
    args.rereads = (is_smooth(problem.activation) and args.needs_sums[0] and problem.input[0].dx.present
                    and problem.y.kind == real_kind(args.sweep.simd) and not problem.accumulate)
    if args.rereads and not problem.dz.present:
        args.passed, args.mode, args.passed_mode = args.dx, WRITE, WRITE


cdef void write_dx(NormalizeGrad* args, Team* team) noexcept nogil:
    run_sweep(&args.sweep, team, dx_task, args)
