"""Describes the plans of a convolution's three passes."""

from libc.string cimport memset

from convgrad.capi cimport convgrad_context
from convgrad._cpu.conv.plan cimport Plan, cycles_to_share
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, want_image
from convgrad._cpu.conv.tasks cimport largest_share
from convgrad._cpu.ops.conv cimport describe_conv_grad
from convgrad._cpu.runtime.team cimport Team, fit_team, init_team, useful_threads
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, HEIGHT, WIDTH


cdef dict describe(str name, const Plan* plan, const Plan* runner, Team* team):
    # `runner` is the pass whose tasks do the plan's work.
    algorithm = plan.algorithm.variants[plan.variant].decode()
    extent = [plan.blocks.extent[axis] for axis in (BATCH, DEPTH, HEIGHT, WIDTH)]
    block = f"{'x'.join(map(str, extent))} pixels of {plan.chunk_groups * plan.chunk_outs} channels"
    scratch = fit_team(team)
    return {
        "pass": name,
        "algorithm": algorithm + (f" {plan.microkernel_name.decode()}" if plan.microkernel_name else ""),
        "panel": f"{plan.panel} channels" + (f", {plan.remark.decode()}" if plan.remark else ""),
        "block": block + (", in the pass that sums dw" if name == "dx" and runner.for_dw else ""),
        "may_skip_zeros": plan.skipping.max_lines > 0,
        "tasks": runner.tasks,
        "largest": largest_share(runner) * runner.tasks,  # over the mean
        "threads": min(runner.tasks, team.size) if useful_threads(team, cycles_to_share(runner)) > 1 else 1,
        "scratch": scratch,
        "with_dw": name == "dx" and runner.for_dw,
    }


cdef list describe_plans(const ConvGradProblem* problem):
    cdef convgrad_context context
    cdef Schedule schedule
    cdef Team team
    plans = []
    memset(&context, 0, sizeof(context))
    context.dry_run = True

    init_team(&team, &context)
    begin_job(&schedule.job, &problem.geometry, &problem.x, &problem.w, NULL, False, problem.algorithm)
    want_image(&schedule.job, &problem.dy, False)
    plan_job(&schedule, &team)
    if schedule.has_image:
        plans.append(describe("y", &schedule.image, &schedule.image, &team))

    init_team(&team, &context)
    describe_conv_grad(&schedule.job, problem)
    plan_job(&schedule, &team)
    if schedule.has_image:
        plans.append(describe("dx", &schedule.image, &schedule.image, &team))
    elif schedule.has_dw and schedule.dw.writes_image:
        plans.append(describe("dx", schedule.dw.fused_dx or &schedule.dw, &schedule.dw, &team))
    if schedule.has_dw:
        plans.append(describe("dw", &schedule.dw, &schedule.dw, &team))
    return plans
