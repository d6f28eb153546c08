"""conv, conv_transpose and conv_grad on the CPU."""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Vector
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, open_team
from convgrad._cpu.tensor.strided cimport read_value, set_real


cdef void set_bias(Job* job, const Vector* bias, char* memory) noexcept nogil:
    # A bias is a batch norm with mean 0 and gain 1, which is exact.
    cdef int64_t channels = job.geometry.groups * job.output.channels
    cdef int64_t channel
    cdef int which
    for which in range(3):
        job.output.coefficients[which] = memory + which * channels * job.simd.real_bytes
        for channel in range(channels):
            set_real(job.simd, job.output.coefficients[which], channel,
                     read_value(bias, channel) if which == 2 else which)


cdef convgrad_status run_schedule(convgrad_context* context, Schedule* schedule, const Vector* bias) noexcept nogil:
    cdef Job* job = &schedule.job
    cdef Team team
    form_team(&team, context)
    job.output.normalizes = bias != NULL and bias.present and job.wants_image
    if job.output.normalizes:
        team.kept_bytes = 3 * job.geometry.groups * job.output.channels * job.simd.real_bytes
    plan_job(schedule, &team)
    if not open_team(&team):
        return team.status
    if job.output.normalizes:
        set_bias(job, bias, team.kept)
    run_job(schedule, &team, NULL)
    return close_team(&team)


cdef convgrad_status run_conv(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, &problem.x, &problem.w, NULL, False, problem.direct_only)
    want_image(&schedule.job, &problem.y, problem.accumulate)
    return run_schedule(context, &schedule, &problem.bias)


cdef convgrad_status run_conv_transpose(convgrad_context* context, const ConvProblem* problem) noexcept nogil:
    cdef Schedule schedule
    begin_job(&schedule.job, &problem.geometry, NULL, &problem.w, &problem.y, True, problem.direct_only)
    want_image(&schedule.job, &problem.x, problem.accumulate)
    return run_schedule(context, &schedule, &problem.bias)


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
    describe_conv_grad(&schedule.job, problem)
    return run_schedule(context, &schedule, NULL)
