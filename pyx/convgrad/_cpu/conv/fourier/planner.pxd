from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan


cdef double choose_tiles(Plan* plan) noexcept nogil
cdef void plan_fourier(Plan* plan, int64_t threads) noexcept nogil
