"""Binds slice_grad."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, CONVGRAD_MAX_RANK, convgrad_context, convgrad_default_slice_options, convgrad_slice_options,
    convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, passed_for_gpu, read_ints, table
from convgrad._bind.gpu cimport gpu_call, view_of
from convgrad._core.describe cimport Described, describe
from convgrad._core.problem cimport SliceProblem
from convgrad._core.slices cimport check_slice_grad
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.slices cimport run_slice_grad


cdef plan(launches, const SliceProblem* problem, dy, dx):
    from convgrad._gpu import slices
    start = [problem.start[axis] for axis in range(problem.dx.rank)]
    step = [problem.stride[axis] for axis in range(problem.dx.rank)]
    slices.slice_grad(launches, view_of(&problem.dy, dy), view_of(&problem.dx, dx), start, step, problem.accumulate)


def slice_grad(dy, dx, tuple start, tuple step, bint accumulate):
    cdef Verdict verdict
    cdef Described slots[2]
    cdef int64_t room[2][CONVGRAD_MAX_RANK]
    cdef SliceProblem problem
    cdef convgrad_slice_options settings = convgrad_default_slice_options(
        read_ints(start, room[0], CONVGRAD_MAX_RANK), read_ints(step, room[1], CONVGRAD_MAX_RANK)
    )
    settings.accumulate = accumulate
    check_slice_grad(begin(&verdict, dy), describe(dy, &slots[0]), describe(dx, &slots[1]), &settings, &problem)
    if passed_for_gpu(&verdict):
        call = gpu_call(("slice_grad", start, step, accumulate), (dy,), (dx,))
        if call.launches:
            plan(call.launches, &problem, dy, dx)
        return call.run()
    with nogil:
        verdict.status = run_slice_grad(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status slice_grad_from_c(
    convgrad_context* context, const convgrad_tensor* dy, const convgrad_tensor* dx,
    const convgrad_slice_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef SliceProblem problem
    check_slice_grad(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), dy, dx, options, &problem)
    return close_verdict(&verdict, verdict.status or run_slice_grad(&verdict.context, &problem))


table.slice_grad = slice_grad_from_c
