from convgrad._cpu.field cimport Box
from convgrad._cpu.plan cimport Worker


cdef void direct_filter_block(Worker* worker, const Box* box) noexcept nogil
