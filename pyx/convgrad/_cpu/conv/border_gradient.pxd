from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef void plan_folding(Plan* plan) noexcept nogil
cdef void make_folded_block(Worker* worker, const Box* box) noexcept nogil
cdef void store_block(Worker* worker, const Box* box, const Strided* block) noexcept nogil
