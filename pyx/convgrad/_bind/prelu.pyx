"""Binds prelu and prelu_grad."""

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, CONVGRAD_OK, convgrad_context, convgrad_default_prelu_options, convgrad_prelu_options,
    convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, passed_for_gpu, table
from convgrad._bind.gpu cimport gpu_call, view_of
from convgrad._core.describe cimport Described, describe
from convgrad._core.prelu cimport check_prelu
from convgrad._core.problem cimport PRELU_ALL, PRELU_CHANNEL, PreluProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.prelu cimport run_prelu

from convgrad._core.order import dense_steps


cdef convgrad_status run_wanted(convgrad_context* context, const PreluProblem* problem) noexcept nogil:
    return run_prelu(context, problem) if problem.result.present or problem.dalpha.present else CONVGRAD_OK


cdef plan(launches, const PreluProblem* problem, x, alpha, dy, result, dalpha):
    from convgrad._gpu import prelu as launcher
    if x.size == 0 and dalpha is None:
        return
    if problem.mode == PRELU_ALL:
        slot_steps = (0,) * problem.x.rank
    elif problem.mode == PRELU_CHANNEL:
        slot_steps = tuple([int(axis == problem.channel_axis) for axis in range(problem.x.rank)])
    else:
        slot_steps = (0, *dense_steps(x.shape[1:]))
    launcher.prelu(
        launches, view_of(&problem.x, x), view_of(&problem.alpha, alpha), view_of(&problem.dy, dy),
        view_of(&problem.result, result), view_of(&problem.dalpha, dalpha), slot_steps, problem.accumulate,
    )


def prelu(x, alpha, dy, result, dalpha, tuple options):
    """`result` is y, or with `dy` it is dx."""
    cdef Verdict verdict
    cdef Described slots[5]
    cdef PreluProblem problem
    cdef convgrad_prelu_options settings = convgrad_default_prelu_options()
    settings.mode, settings.layout, settings.accumulate = options
    check_prelu(
        begin(&verdict, x), dy is not None, describe(x, &slots[0]), describe(alpha, &slots[1]), describe(dy, &slots[2]),
        describe(result, &slots[3]), describe(dalpha, &slots[4]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        call = gpu_call(("prelu", options), (x, alpha, dy), (result, dalpha))
        if call.launches:
            plan(call.launches, &problem, x, alpha, dy, result, dalpha)
        return call.run()
    with nogil:
        verdict.status = run_wanted(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status prelu_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* y,
    const convgrad_prelu_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef PreluProblem problem
    check_prelu(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), False, x, alpha, NULL, y, NULL, options, &problem)
    return close_verdict(&verdict, verdict.status or run_prelu(&verdict.context, &problem))


cdef convgrad_status prelu_grad_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dalpha, const convgrad_prelu_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef PreluProblem problem
    check_prelu(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), True, x, alpha, dy, dx, dalpha, options, &problem)
    return close_verdict(&verdict, verdict.status or run_wanted(&verdict.context, &problem))


table.prelu, table.prelu_grad = prelu_from_c, prelu_grad_from_c
