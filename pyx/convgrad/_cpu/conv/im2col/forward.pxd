from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void plan_forward(Plan* plan, int64_t threads) noexcept nogil
cdef void forward_block(Worker* worker, const Box* box) noexcept nogil
