from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void transform_filter(const Plan* plan, int64_t piece, char* shared, char* own) noexcept nogil
cdef void fourier_block(Worker* worker, const Box* box) noexcept nogil
