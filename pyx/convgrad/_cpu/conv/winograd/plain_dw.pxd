from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void plan_plain_blocks(Plan* plan) noexcept nogil
cdef void add_plain_block(Worker* worker, const Box* box) noexcept nogil
