from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


cdef void plan_integer_check(Plan* plan) noexcept nogil
# Once the task's sums are finished. `box` has its output channels.
cdef void record_energies(const Worker* worker, const Box* box, int64_t task) noexcept nogil
cdef bint is_rounding_small(const Plan* plan, const char* shared) noexcept nogil
