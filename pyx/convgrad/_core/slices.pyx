"""Checks slice_grad."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_INDEX_ERROR, CONVGRAD_TYPE_ERROR, CONVGRAD_VALUE_ERROR, convgrad_default_slice_options,
)
from convgrad._core.call cimport READ, WRITE, OperandList, begin_operands, expect_no_overlap, take
from convgrad._core.problem cimport OPAQUE
from convgrad._core.status cimport dtype_text, read_struct, refuse
from convgrad._core.tensor cimport Operand, expect_type_of


cdef bint stays_within(int64_t length, int64_t start, int64_t step, int64_t count) noexcept nogil:
    if count == 0:
        return True
    if not 0 <= start < length:
        return False
    return count == 1 or -(start // (count - 1)) <= step <= (length - 1 - start) // (count - 1)


cdef void resolve_axis(Verdict* verdict, SliceProblem* problem, int axis, int64_t start, int64_t step) noexcept nogil:
    cdef int64_t count = problem.dy.shape[axis]
    if step == 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "step is 0 on axis %d; expected any other value", axis)
        return
    if not stays_within(problem.dx.shape[axis], start, step, count):
        refuse(verdict, CONVGRAD_INDEX_ERROR,
               "dy has %lld entries on axis %d, placed from %lld in steps of %lld; expected them within %lld",
               count, axis, start, step, problem.dx.shape[axis])
        return
    if count < 2:
        step = 1
    if step < 0:
        start += (count - 1) * step
        step = -step
        if problem.dy.step[axis] != 0:
            problem.dy.data += (count - 1) * problem.dy.step[axis]
            problem.dy.step[axis] = -problem.dy.step[axis]
    problem.start[axis] = start if count > 0 else 0
    problem.stride[axis] = step


cdef void check_slice_grad(
    Verdict* verdict, const convgrad_tensor* dy, const convgrad_tensor* dx, const convgrad_slice_options* given,
    SliceProblem* problem,
) noexcept nogil:
    cdef OperandList call
    begin_operands(&call, verdict)
    cdef Operand* upstream = take(&call, "dy", dy, READ)
    cdef Operand* result = take(&call, "out", dx, WRITE)
    cdef int rank = result.view.rank, axis
    cdef convgrad_slice_options options = convgrad_default_slice_options(NULL, NULL)
    read_struct(verdict, "options", given, &options, sizeof(options))
    if upstream.view.rank != rank:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "dy has %d axes; expected %d, like out", upstream.view.rank, rank)
    if rank > 0 and (options.start == NULL or options.step == NULL):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "start or step is NULL; expected %d entries in each", rank)
    if options.accumulate and upstream.view.kind == OPAQUE:
        refuse(verdict, CONVGRAD_TYPE_ERROR,
               "dy has type %s; expected float32, float64, float16 or bfloat16 with accumulate",
               dtype_text(upstream.dtype).chars)
    expect_type_of(verdict, result, upstream)
    expect_no_overlap(&call)
    if verdict.status:
        return

    problem.dx = result.view
    problem.dy = upstream.view
    problem.accumulate = options.accumulate != 0
    for axis in range(rank):
        resolve_axis(verdict, problem, axis, options.start[axis], options.step[axis])
