"""The fused unit: one or two convolutions, and the norm that they lead into.

    inference    the convolution's epilogue does all the rest
    training     its epilogue takes the statistics, and one more pass normalises, adds, activates and writes the mask
    frozen       as in training, but with the running statistics
    backward     one pass takes the norm's sums; each convolution's dy is then formed as it is packed
"""

from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_OK
from convgrad._core.problem cimport NORM_INFER, NORM_TRAIN, NormProblem, UnitConv
from convgrad._cpu.conv.epilogue cimport Epilogue
from convgrad._cpu.conv.schedule cimport Schedule, add_image, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.normalize cimport (
    Normalize, activation_of, plan_normalize, run_normalize, set_coefficients,
)
from convgrad._cpu.elementwise.normalize_grad cimport NormalizeGrad, plan_normalize_grad, run_normalize_grad
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.runtime.processor cimport simd_for
from convgrad._cpu.runtime.team cimport Team, close_team, init_team, open_team
from convgrad._cpu.tensor.prologue cimport NormGrad


cdef void plan_forward(Schedule* schedule, const UnitProblem* problem, int index, Team* team) noexcept nogil:
    cdef const UnitConv* conv = &problem.conv[index]
    cdef const NormProblem* norm = &problem.norm
    cdef Epilogue* epilogue = &schedule.job.output.epilogue
    begin_job(&schedule.job, &conv.geometry, &conv.x, &conv.w, NULL, False, problem.algorithm)
    want_image(&schedule.job, &norm.y if norm.mode == NORM_INFER else &norm.input[index].x, False)
    epilogue.has_coefficients = norm.mode == NORM_INFER
    epilogue.measures, epilogue.stored_kind, epilogue.eps = norm.mode == NORM_TRAIN, norm.y.kind, norm.eps
    if norm.mode == NORM_INFER and index == 0:
        add_image(&schedule.job, &norm.y if norm.inputs == 2 else &norm.z)  # a shortcut has left its result in y
        epilogue.activation = activation_of(norm)
    plan_job(schedule, team)


cdef void run_forward(Schedule* schedule, Normalize* normalize, int index, Team* team) noexcept nogil:
    # Leaves the norm's coefficients set: from the running statistics, or from those that the convolution takes.
    cdef Moments* moments = normalize.moments[index]
    if not moments:
        set_coefficients(normalize, index, 0, team)
    if normalize.problem.mode == NORM_INFER:
        schedule.job.output.epilogue.coefficients = normalize.coefficients[index]
    run_job(schedule, team, moments)
    if moments:
        set_coefficients(normalize, index, schedule.image.splits, team)


cdef convgrad_status run_unit(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef const NormProblem* norm = &problem.norm
    cdef int64_t channels = norm.y.shape[1]
    cdef int64_t coefficient_bytes = channels * simd_for(norm.y.kind).real_bytes
    cdef bint is_empty = norm.y.shape[0] == 0
    cdef bint has_norm_pass = norm.mode != NORM_INFER and not is_empty
    cdef bint measures = norm.mode == NORM_TRAIN and not is_empty
    cdef int64_t coefficients_at[2]
    cdef int64_t moments_at[2]
    cdef Schedule schedules[2]
    cdef int index, which
    cdef Normalize normalize
    cdef Team team
    if norm.mode == NORM_INFER and is_empty:
        return CONVGRAD_OK
    normalize.problem = norm
    init_team(&team, context)
    for index in range(norm.inputs):
        plan_forward(&schedules[index], problem, index, &team)
        coefficients_at[index] = add_buffer(&team.kept_bytes, FORWARD_COEFFICIENTS * coefficient_bytes)
        moments_at[index] = add_buffer(
            &team.kept_bytes, schedules[index].max_image_splits * channels * sizeof(Moments) if measures else 0)
    if has_norm_pass:
        plan_normalize(&normalize, &team)
    if not open_team(&team):
        return team.status

    for index in range(norm.inputs - 1, -1, -1):
        normalize.moments[index] = <Moments*>(team.kept + moments_at[index]) if measures else NULL
        for which in range(FORWARD_COEFFICIENTS):
            normalize.coefficients[index][which] = team.kept + coefficients_at[index] + which * coefficient_bytes
        run_forward(&schedules[index], &normalize, index, &team)
    if has_norm_pass:
        run_normalize(&normalize, &team)
    return close_team(&team)


cdef void plan_backward(Schedule* schedule, const UnitProblem* problem, int index, const NormGrad* prologue,
                        Team* team) noexcept nogil:
    cdef const UnitConv* conv = &problem.conv[index]
    cdef bint accumulate = problem.norm.accumulate
    begin_job(&schedule.job, &conv.geometry, &conv.x, &conv.w, &problem.norm.y, True, problem.algorithm)
    schedule.job.dy.norm, schedule.job.accumulate = prologue, accumulate
    if conv.dx.present:
        want_image(&schedule.job, &conv.dx, accumulate)
        add_image(&schedule.job, &conv.added_to_dx)
    if conv.dw.present:
        want_dw(&schedule.job, &conv.dw)
    plan_job(schedule, team)


cdef convgrad_status run_unit_grad(convgrad_context* context, const UnitProblem* problem) noexcept nogil:
    cdef Schedule schedules[2]
    cdef NormalizeGrad norm_grad
    cdef Team team
    cdef int index
    init_team(&team, context)
    plan_normalize_grad(&norm_grad, &problem.norm, problem.conv, &team)
    for index in range(problem.norm.inputs):
        plan_backward(&schedules[index], problem, index, &norm_grad.norms[index], &team)
    if not open_team(&team):
        return team.status
    run_normalize_grad(&norm_grad, &team)
    for index in range(problem.norm.inputs):
        run_job(&schedules[index], &team, NULL)
    return close_team(&team)
