from convgrad.paddle._call cimport Call


cdef void run_prelu(Call* call) noexcept nogil
cdef void run_prelu_grad(Call* call) noexcept nogil
