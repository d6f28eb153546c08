from convgrad.paddle._call cimport Call


cdef void run_batch_norm(Call* call) noexcept nogil
cdef void run_batch_norm_grad(Call* call) noexcept nogil
