from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void pack_depthwise_filter(Worker* worker, const Box* box) noexcept nogil
cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil
