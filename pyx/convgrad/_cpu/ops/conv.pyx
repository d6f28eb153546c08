"""conv, conv_transpose and conv_grad on the CPU."""

from libc.stdint cimport int64_t

from convgrad._cpu.conv.epilogue cimport ADD_BIAS, Step, append_activation, append_step
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.kernels.simd cimport BIAS
from convgrad._cpu.runtime.team cimport Team, close_team, init_team, open_team
from convgrad._cpu.tensor.strided cimport read_value, set_real


cdef convgrad_status run_image(convgrad_context* context, Schedule* schedule,
                               const ConvProblem* problem) noexcept nogil:
    # For a job that has its operands, but no epilogue yet.
    cdef Job* job = &schedule.job
    cdef int64_t channels = job.geometry.groups * job.output.channels
    cdef int64_t channel
    cdef Step* bias = NULL
    cdef Team team
    init_team(&team, context)
    if problem.bias.present and job.wants_image:
        bias = append_step(&job.output.epilogue, ADD_BIAS)
        team.kept_bytes = channels * job.simd.real_bytes
    append_activation(&job.output.epilogue, problem.activation, problem.slope)
    plan_job(schedule, &team)
    if not open_team(&team):
        return team.status
    if bias:  # which may have any type and stride, and is wanted as reals
        bias.coefficients[<int>BIAS] = team.kept
        for channel in range(channels):
            set_real(job.simd, team.kept, channel, read_value(&problem.bias, channel))
    run_job(schedule, &team, NULL)
    return close_team(&team)


cdef convgrad_status run_conv(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, &problem.x, &problem.w, NULL, False, problem.direct_only)
    want_image(&schedule.job, &problem.y, problem.accumulate)
    return run_image(context, &schedule, problem)


cdef convgrad_status run_conv_transpose(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, NULL, &problem.w, &problem.y, True, problem.direct_only)
    want_image(&schedule.job, &problem.x, problem.accumulate)
    return run_image(context, &schedule, problem)


cdef void describe_conv_grad(Job* job, const ConvGradProblem* problem) noexcept nogil:
    begin_job(job, &problem.geometry, &problem.x if problem.dw.present else NULL, &problem.w, &problem.dy, True,
              problem.direct_only)
    job.accumulate, job.dbias = problem.accumulate, problem.dbias
    if problem.dx.present:
        want_image(job, &problem.dx, problem.accumulate)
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
