from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void fourier_dw_block(Worker* worker, const Box* box) noexcept nogil
cdef void inverse_transform_fourier_dw(Worker* worker, const Box* box) noexcept nogil
