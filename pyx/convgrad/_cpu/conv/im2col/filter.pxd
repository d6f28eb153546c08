from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Strided


cdef bint has_dense_rows(const Plan* plan) noexcept nogil
cdef void place_filter(Plan* plan) noexcept nogil
cdef void copy_filter(const Plan* plan, Team* team) noexcept nogil
cdef Strided filter_of(const Worker* worker) noexcept nogil
