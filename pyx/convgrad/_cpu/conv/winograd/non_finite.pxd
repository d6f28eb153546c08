from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void recompute_non_finite(Worker* worker, const Box* panel) noexcept nogil
