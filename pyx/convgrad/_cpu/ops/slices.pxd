from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport SliceProblem


cdef convgrad_status run_slice_grad(convgrad_context* context, const SliceProblem* problem) noexcept nogil
