from convgrad.paddle._call cimport Call


cdef void run_bias(Call* call) noexcept nogil
cdef void run_bias_grad(Call* call) noexcept nogil
