from libc.stdint cimport int64_t

from convgrad._cpu.field cimport Box
from convgrad._cpu.plan cimport Job, Plan, Worker


cdef bint suits_depthwise(const Job* job) noexcept nogil
cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil
cdef void pack_depthwise_filter(Worker* worker, const Box* box) noexcept nogil
cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil
