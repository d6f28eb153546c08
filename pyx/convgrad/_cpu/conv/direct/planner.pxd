from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan


cdef void plan_direct_image(Plan* plan, int64_t threads) noexcept nogil
cdef void plan_direct_fused_dx(Plan* plan, const int64_t* extent) noexcept nogil
