from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Job, Plan


cdef bint suits_depthwise(const Job* job) noexcept nogil
cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil
