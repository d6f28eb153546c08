from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void direct_dw_block(Worker* worker, const Box* box) noexcept nogil
