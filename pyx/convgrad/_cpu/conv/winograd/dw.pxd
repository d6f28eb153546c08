from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void plan_winograd_dw(Plan* plan, int64_t threads) noexcept nogil
cdef void clear_winograd_sums(Worker* worker, const Box* box) noexcept nogil
cdef void winograd_dw_block(Worker* worker, const Box* box) noexcept nogil
cdef void inverse_transform_winograd_dw(Worker* worker, const Box* box) noexcept nogil
