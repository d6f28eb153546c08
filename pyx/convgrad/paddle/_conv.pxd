from convgrad.paddle._call cimport Call


cdef void run_conv(Call* call) noexcept nogil
cdef void run_conv_grad(Call* call) noexcept nogil
cdef void run_conv_transpose(Call* call) noexcept nogil
cdef void run_conv_transpose_grad(Call* call) noexcept nogil
