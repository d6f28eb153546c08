"""Describes the plans of a convolution's three passes."""

from libc.string cimport memset

from convgrad.capi cimport convgrad_context
from convgrad._cpu.conv.plan cimport (
    DEPTHWISE_CHANNEL_LANES, DEPTHWISE_ROW_LANES, GROUP_LANES, PIXEL_LANES, WINOGRAD, Plan,
)
from convgrad._cpu.conv.schedule cimport Schedule, begin_job, plan_job, want_image
from convgrad._cpu.kernels.leaves cimport DOT
from convgrad._cpu.ops.conv cimport describe_conv_grad
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.team cimport Team, fit_team, form_team, useful_threads
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, HEIGHT, WIDTH, pixels_of

ALGORITHMS = ["channel lanes", "pixel lanes", "group lanes", "depthwise channel lanes", "depthwise row lanes"]
SCHEMES = ["F(4x4, 3x3)", "F(2x2, 3x3)", "F(2x2, 5x5)", "F(4, 3)", "F(2, 5)"]


cdef str describe_tile(const Plan* plan):
    if plan.algorithm == DEPTHWISE_CHANNEL_LANES or plan.algorithm == DEPTHWISE_ROW_LANES:
        return f"{plan.leaves.stencil_positions} positions x 1 vector of {plan.leaves.lanes}"
    cdef int vectors = (plan.leaves.tile_vectors if plan.algorithm == PIXEL_LANES else
                        plan.panel if plan.algorithm == GROUP_LANES else ceil_div(plan.panel, plan.leaves.lanes))
    return f"{plan.leaves.tile_rows[vectors]} rows x {vectors} vectors of {plan.leaves.lanes}"


cdef double largest_piece(const Plan* plan):
    # Its size over the mean, at most.
    cdef double share = <double>ceil_div(plan.blocks.count, plan.cuts) * pixels_of(plan.blocks.extent)
    share *= min(<double>plan.chunk_groups / plan.job.geometry.groups, 1) * min(<double>plan.chunk_outs / plan.outs, 1)
    return share * plan.chunk_rows / (plan.ins * plan.taps) / pixels_of(plan.blocks.size) * plan.pieces


cdef dict describe(str name, const Plan* plan, const Plan* runner, Team* team):
    # `runner` is the pass whose pieces do the plan's work.
    algorithm = f"winograd {SCHEMES[plan.tiling.scheme]}" if plan.algorithm == WINOGRAD else ALGORITHMS[plan.algorithm]
    extent = [plan.blocks.extent[axis] for axis in (BATCH, DEPTH, HEIGHT, WIDTH)]
    block = f"{'x'.join(map(str, extent))} pixels of {plan.chunk_groups * plan.chunk_outs} channels"
    scratch = fit_team(team)
    return { "pass": name, "algorithm": algorithm + (" bfloat16 dot" if plan.product == DOT else ""),
            "tile": describe_tile(plan), "block": block + (", in the pass that sums dw" if name == "dx"
                                                           and runner.for_filter else ""), "pieces": runner.pieces,
            "largest": largest_piece(runner), "threads": min(runner.pieces, team.size)
            if useful_threads(team, runner.cycles) > 1 else 1, "scratch": scratch,
            "with_dw": name == "dx" and runner.for_filter, }


cdef list describe_plans(const ConvGradProblem* problem):
    cdef convgrad_context context
    cdef Schedule schedule
    cdef Team team
    plans = []
    memset(&context, 0, sizeof(context))
    context.dry_run = True

    form_team(&team, &context)
    begin_job(&schedule.job, &problem.geometry, &problem.x, &problem.w, NULL, False, problem.direct_only)
    want_image(&schedule.job, &problem.dy, False)
    plan_job(&schedule, &team)
    if schedule.has_image:
        plans.append(describe("y", &schedule.image, &schedule.image, &team))

    form_team(&team, &context)
    describe_conv_grad(&schedule.job, problem)
    plan_job(&schedule, &team)
    if schedule.has_image:
        plans.append(describe("dx", &schedule.image, &schedule.image, &team))
    elif schedule.has_filter and schedule.filter.writes_image:
        plans.append(describe("dx", schedule.filter.companion or &schedule.filter, &schedule.filter, &team))
    if schedule.has_filter:
        plans.append(describe("dw", &schedule.filter, &schedule.filter, &team))
    return plans
