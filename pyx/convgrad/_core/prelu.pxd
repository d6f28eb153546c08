from libc.stdint cimport int32_t

from convgrad.capi cimport convgrad_context, convgrad_prelu_options, convgrad_status, convgrad_tensor
from convgrad._core.problem cimport PreluProblem


cdef convgrad_status check_prelu(
    convgrad_context* context, int32_t device, const convgrad_tensor* x, const convgrad_tensor* alpha,
    const convgrad_tensor* y, const convgrad_prelu_options* options, PreluProblem* problem,
) noexcept nogil

cdef convgrad_status check_prelu_grad(
    convgrad_context* context, int32_t device, const convgrad_tensor* x, const convgrad_tensor* alpha,
    const convgrad_tensor* dy, const convgrad_tensor* dx, const convgrad_tensor* dalpha,
    const convgrad_prelu_options* options, PreluProblem* problem,
) noexcept nogil
