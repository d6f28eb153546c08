from convgrad._cpu.tensor.strided cimport Box
from convgrad._cpu.conv.plan cimport Worker


cdef void mend_panel(Worker* worker, const Box* panel) noexcept nogil
