from convgrad.paddle._call cimport Call


cdef void run_unit(Call* call) noexcept nogil
cdef void run_unit_grad(Call* call) noexcept nogil
