"""conv, conv_transpose and conv_grad on the CPU."""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Vector
from convgrad._cpu.conv.epilogue cimport Epilogue
from convgrad._cpu.conv.schedule cimport Schedule, add_image, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.kernels.simd cimport BIAS, SLOPE, Activation, Simd
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.runtime.team cimport Team, close_team, init_team, open_team
from convgrad._cpu.tensor.strided cimport read_value, set_real


cdef char* as_reals(const Simd* simd, const Vector* vector, int64_t count, char* reals) noexcept nogil:
    # The vector may have any type and stride. Returns `reals`, filled, or NULL if there is no vector.
    cdef int64_t index
    if not vector.present:
        return NULL
    for index in range(count):
        set_real(simd, reals, index, read_value(vector, index))
    return reals


cdef convgrad_status run_image(convgrad_context* context, Schedule* schedule,
                               const ConvProblem* problem) noexcept nogil:
    # For a job that has its operands, but no epilogue yet.
    cdef Job* job = &schedule.job
    cdef Epilogue* epilogue = &job.output.epilogue
    cdef int64_t channels = job.geometry.groups * job.output.channels if job.wants_image else 0
    cdef Team team
    init_team(&team, context)
    cdef int64_t bias_at = add_buffer(&team.kept_bytes, problem.bias.present * channels * job.simd.real_bytes)
    cdef int64_t alpha_at = add_buffer(&team.kept_bytes, problem.alpha.present * channels * job.simd.real_bytes)
    epilogue.has_coefficients = problem.bias.present or problem.alpha.present
    epilogue.activation = Activation(problem.activation, problem.slope)
    add_image(job, &problem.added)
    plan_job(schedule, &team)
    if not open_team(&team):
        return team.status
    if channels and epilogue.has_coefficients:
        epilogue.coefficients[<int>BIAS] = as_reals(job.simd, &problem.bias, channels, team.kept + bias_at)
        epilogue.coefficients[<int>SLOPE] = as_reals(job.simd, &problem.alpha, channels, team.kept + alpha_at)
    run_job(schedule, &team, NULL)
    return close_team(&team)


cdef convgrad_status run_conv(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, &problem.x, &problem.w, NULL, False, problem.algorithm)
    want_image(&schedule.job, &problem.y, problem.accumulate)
    return run_image(context, &schedule, problem)


cdef convgrad_status run_conv_transpose(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, NULL, &problem.w, &problem.y, True, problem.algorithm)
    want_image(&schedule.job, &problem.x, problem.accumulate)
    return run_image(context, &schedule, problem)


cdef void describe_conv_grad(Job* job, const ConvGradProblem* problem) noexcept nogil:
    begin_job(job, &problem.geometry, &problem.x if problem.dw.present else NULL, &problem.w, &problem.dy, True,
              problem.algorithm)
    job.accumulate, job.dbias = problem.accumulate, problem.dbias
    if problem.dx.present:
        want_image(job, &problem.dx, problem.accumulate)
        add_image(job, &problem.added)
    if problem.dw.present:
        want_dw(job, &problem.dw)


cdef convgrad_status run_conv_grad(convgrad_context* context, const ConvGradProblem* problem) noexcept nogil:
    cdef Schedule schedule
    cdef Team team
    describe_conv_grad(&schedule.job, problem)
    init_team(&team, context)
    plan_job(&schedule, &team)
    if not open_team(&team):
        return team.status
    run_job(&schedule, &team, NULL)
    return close_team(&team)
