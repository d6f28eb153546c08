from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void pack_direct_filter(const Plan* plan, int64_t task, char* shared, char* local) noexcept nogil
cdef void direct_block(Worker* worker, const Box* box) noexcept nogil
