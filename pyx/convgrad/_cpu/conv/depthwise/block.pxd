from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport DEPTHWISE_ROW_LANES, Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


# One tap of one axis: its offsets in the source and in the weights, and the outputs, from `first` to
# `end`, for which it reads inside the source.
cdef struct Reach:
    int64_t source, weight, first, end

cdef void pack_depthwise_filter(Worker* worker, const Box* box) noexcept nogil
cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil


cdef inline bint by_rows(const Plan* plan) noexcept nogil:
    return plan.algorithm == DEPTHWISE_ROW_LANES
