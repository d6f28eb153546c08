from libc.stdint cimport int64_t

from convgrad._cpu.field cimport Box
from convgrad._cpu.plan cimport Plan, Worker


cdef void plan_winograd(Plan* plan, int64_t threads) noexcept nogil
cdef void winograd_block(Worker* worker, const Box* box) noexcept nogil
