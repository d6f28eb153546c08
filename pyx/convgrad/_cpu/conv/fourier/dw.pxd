from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void correlate_block(Worker* worker, const Box* box) noexcept nogil
cdef void collect_dw(Worker* worker, const Box* box) noexcept nogil
