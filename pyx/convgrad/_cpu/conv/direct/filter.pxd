from convgrad._cpu.tensor.strided cimport Box
from convgrad._cpu.conv.plan cimport Worker


cdef void direct_filter_block(Worker* worker, const Box* box) noexcept nogil
