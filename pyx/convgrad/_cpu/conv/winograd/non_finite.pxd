from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void mend_panel(Worker* worker, const Box* panel) noexcept nogil
