"""Collects a call's operands, and checks that what it writes shares memory with nothing."""

from convgrad.capi cimport CONVGRAD_VALUE_ERROR, convgrad_dtype
from convgrad._core.overlap cimport SHARED, UNDECIDED, Overlap, overlap_between, overlap_within
from convgrad._core.problem cimport OPAQUE
from convgrad._core.status cimport refuse
from convgrad._core.tensor cimport count_elements, read_data, read_shape, read_steps


cdef void begin_operands(OperandList* call, Verdict* verdict) noexcept nogil:
    call.verdict, call.count = verdict, 0


cdef Operand* take(OperandList* call, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Verdict* verdict = call.verdict
    cdef Operand* operand = &call.operand[call.count]
    call.count += 1
    operand.name = name
    operand.written = use & WRITE != 0
    operand.dtype = convgrad_dtype(0, 0, 0)
    operand.elements = 0
    operand.low = operand.high = 0
    operand.view.present = False
    operand.view.data = NULL
    operand.view.kind = OPAQUE
    operand.view.itemsize = 0
    operand.view.rank = 0
    if tensor == NULL:
        if not use & OPTIONAL:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is NULL; expected a tensor", name)
        return operand
    if not verdict.status:
        read_shape(verdict, tensor, operand)
    if not verdict.status and use & (READ | WRITE):
        read_steps(verdict, tensor, operand)
        if verdict.device == NO_DEVICE or verdict.context.dry_run:
            # Never read. Planning offsets it, which C does not allow of NULL.
            operand.view.data = <char*>(<size_t>1 << 62)
        elif not verdict.status:
            read_data(verdict, tensor, verdict.device, use & ANY_ADDRESS != 0, operand)
    return operand


cdef void expect_own_places(Verdict* verdict, const Operand* operand) noexcept nogil:
    cdef Overlap overlap = overlap_within(&operand.view)
    if overlap == SHARED:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has elements that overlap in memory; expected strides that give each element its own place",
               operand.name)
    elif overlap == UNDECIDED:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has strides too irregular to rule out overlap; expected each element to have its own place",
               operand.name)


cdef void expect_apart(Verdict* verdict, const Operand* written, const Operand* other) noexcept nogil:
    cdef Overlap overlap = overlap_between(&written.view, &other.view)
    if overlap == SHARED:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s shares memory with %s; expected an array that is written to overlap no other",
               written.name, other.name)
    elif overlap == UNDECIDED:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s may share memory with %s, as their strides are too irregular to tell; expected no overlap",
               written.name, other.name)


cdef void allow_in_place(const Operand* result, Operand* source) noexcept nogil:
    """Hides from the overlap check a source that is exactly the result, which then stands for both."""
    cdef int axis
    if not (result.view.present and source.view.present and result.view.data == source.view.data):
        return
    for axis in range(result.view.rank):
        if result.view.step[axis] != source.view.step[axis]:
            return
    source.low = source.high = 0


cdef void expect_no_overlap(OperandList* call) noexcept nogil:
    cdef const Operand* written
    cdef const Operand* other
    cdef int first, second
    for first in range(call.count):
        written = &call.operand[first]
        if call.verdict.status or not written.written or written.low == written.high:
            continue
        expect_own_places(call.verdict, written)
        for second in range(call.count):
            other = &call.operand[second]
            if other.written and second >= first:
                continue
            if written.low < other.high and other.low < written.high:
                expect_apart(call.verdict, written, other)


cdef void answer_shape(
    Verdict* verdict, convgrad_shape shape, const Operand* model, convgrad_shape* answer
) noexcept nogil:
    count_elements(verdict, "the result", shape.ndim, shape.shape, model.view.itemsize)
    if answer == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "shape is NULL; expected a place for the answer")
    elif not verdict.status:
        answer[0] = shape
