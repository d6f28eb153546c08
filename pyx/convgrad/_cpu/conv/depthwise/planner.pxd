from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport Plan


cdef bint has_short_ends(const Axis* across) noexcept nogil
cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil
