"""The fused unit: convolutions and their normalisation.

Going forward the convolution's store takes the statistics, or in inference does all the rest. Going backward the
normalisation's sums come first.
"""

from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport UNIT_INFER, UNIT_TRAIN, Branch
from convgrad._cpu.conv.epilogue cimport Output
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.elementwise.moments cimport Moments, merge_splits
from convgrad._cpu.elementwise.normalize cimport (
    Normalize, activation_of, plan_normalize, run_normalize, set_coefficients,
)
from convgrad._cpu.elementwise.normalize_grad cimport NormalizeGrad, plan_normalize_grad, run_normalize_grad
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.runtime.processor cimport simd_for
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, open_team
from convgrad._cpu.tensor.prologue cimport NormGrad
from convgrad._cpu.tensor.strided cimport image_array


cdef void plan_branch(Schedule* schedule, const UnitProblem* problem, int index, Team* team) noexcept nogil:
    cdef const Branch* branch = &problem.branch[index]
    cdef Output* output = &schedule.job.output
    begin_job(&schedule.job, &branch.geometry, &branch.x, &branch.w, NULL, False, problem.direct_only)
    want_image(&schedule.job, &problem.y if problem.mode == UNIT_INFER else &branch.conv, False)
    output.measures, output.normalizes = problem.mode == UNIT_TRAIN, problem.mode == UNIT_INFER
    output.eps = problem.eps
    if problem.mode == UNIT_INFER and index == 0:
        # A shortcut runs first, and leaves its result in y.
        output.activation = activation_of(problem)
        if problem.branches == 2 or problem.z.present:
            output.residual = image_array(&problem.y if problem.branches == 2 else &problem.z, branch.geometry.groups)
    plan_job(schedule, team)


cdef void run_branch(Schedule* schedule, Normalize* norm, int index, Team* team) noexcept nogil:
    cdef Moments* moments = norm.moments[index]
    schedule.job.output.coefficients = norm.coefficients[index]
    if not moments:
        set_coefficients(norm, index)
    run_job(schedule, team, moments)
    if moments:
        merge_splits(moments, schedule.image.splits, norm.problem.y.shape[1])
        set_coefficients(norm, index)


cdef convgrad_status run_unit(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef int64_t channels = problem.y.shape[1]
    cdef int64_t row_bytes = channels * simd_for(problem.y.kind).real_bytes
    cdef bint finishes = problem.mode != UNIT_INFER and problem.y.shape[0] > 0
    cdef bint measures = finishes and problem.mode == UNIT_TRAIN
    cdef int64_t coefficients_at[2]
    cdef int64_t moments_at[2]
    cdef Schedule schedules[2]
    cdef int index, which
    cdef Normalize norm
    cdef Team team
    if problem.mode == UNIT_INFER and problem.y.shape[0] == 0:
        return CONVGRAD_OK
    norm.problem = problem
    form_team(&team, context)
    for index in range(problem.branches):
        plan_branch(&schedules[index], problem, index, &team)
        coefficients_at[index] = add_buffer(&team.kept_bytes, 3 * row_bytes)
        moments_at[index] = add_buffer(&team.kept_bytes,
                                  schedules[index].max_image_splits * channels * sizeof(Moments) if measures else 0)
    if finishes:
        plan_normalize(&norm, &team)
    if not open_team(&team):
        return team.status

    for index in range(problem.branches - 1, -1, -1):
        norm.moments[index] = <Moments*>(team.kept + moments_at[index]) if measures else NULL
        for which in range(3):
            norm.coefficients[index][which] = team.kept + coefficients_at[index] + which * row_bytes
        run_branch(&schedules[index], &norm, index, &team)
    if finishes:
        run_normalize(&norm, &team)
    return close_team(&team)


cdef void plan_gradients(Schedule* schedule, const UnitProblem* problem, const Branch* branch, const NormGrad* norm,
                         Team* team) noexcept nogil:
    begin_job(&schedule.job, &branch.geometry, &branch.x, &branch.w, &problem.y, True, problem.direct_only)
    schedule.job.dy.norm, schedule.job.accumulate = norm, problem.accumulate
    if branch.dx.present:
        want_image(&schedule.job, &branch.dx, problem.accumulate)
    if branch.dw.present:
        want_dw(&schedule.job, &branch.dw)
    plan_job(schedule, team)


cdef convgrad_status run_unit_grad(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef Schedule schedules[2]
    cdef NormalizeGrad args
    cdef Team team
    cdef int index
    form_team(&team, context)
    plan_normalize_grad(&args, problem, &team)
    for index in range(problem.branches):
        plan_gradients(&schedules[index], problem, &problem.branch[index], &args.norms[index], &team)
    if not open_team(&team):
        return team.status
    run_normalize_grad(&args, &team)
    for index in range(problem.branches):
        run_job(&schedules[index], &team, NULL)
    return close_team(&team)
