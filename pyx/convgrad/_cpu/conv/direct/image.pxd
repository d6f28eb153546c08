from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Box


cdef void pack_direct_filter(const Plan* plan, Team* team) noexcept nogil
cdef void direct_block(Worker* worker, const Box* box) noexcept nogil
