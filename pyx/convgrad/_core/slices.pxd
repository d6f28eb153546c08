from libc.stdint cimport int32_t

from convgrad.capi cimport convgrad_context, convgrad_slice_options, convgrad_status, convgrad_tensor
from convgrad._core.problem cimport SliceProblem


cdef convgrad_status check_slice_grad(
    convgrad_context* context, int32_t device, const convgrad_tensor* dy, const convgrad_tensor* dx,
    const convgrad_slice_options* options, SliceProblem* problem,
) noexcept nogil
