from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan


cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil
