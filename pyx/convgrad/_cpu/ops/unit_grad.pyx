"""The fused unit going backward: the normalisation's sums, and then the convolutions' gradients."""

from convgrad._core.problem cimport Branch
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, run_job, want_dw, want_image
from convgrad._cpu.elementwise.normalize_grad cimport NormalizeGrad, plan_normalize_grad, run_normalize_grad
from convgrad._cpu.runtime.team cimport Team, close_team, form_team, open_team
from convgrad._cpu.tensor.prologue cimport NormGrad


cdef void plan_branch(Schedule* schedule, const UnitProblem* problem, const Branch* branch, const NormGrad* norm,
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
    cdef NormalizeGrad task
    cdef Team team
    cdef int index
    form_team(&team, context)
    plan_normalize_grad(&task, problem, &team)
    for index in range(problem.branches):
        plan_branch(&schedules[index], problem, &problem.branch[index], &task.norms[index], &team)
    if not open_team(&team):
        return team.status
    run_normalize_grad(&task, &team)
    for index in range(problem.branches):
        run_job(&schedules[index], &team, NULL)
    return close_team(&team)
