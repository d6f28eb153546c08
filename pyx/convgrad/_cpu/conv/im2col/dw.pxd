from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void plan_dw(Plan* plan, int64_t threads) noexcept nogil
cdef void dw_block(Worker* worker, const Box* box) noexcept nogil
