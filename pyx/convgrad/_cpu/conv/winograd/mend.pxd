from convgrad._cpu.field cimport Box
from convgrad._cpu.plan cimport Worker


cdef void mend_panel(Worker* worker, const Box* panel) noexcept nogil
