from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan


cdef bint can_afford_ends(const Plan* plan) noexcept nogil
cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil
