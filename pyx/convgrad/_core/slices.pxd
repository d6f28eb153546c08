from convgrad.capi cimport convgrad_slice_options, convgrad_tensor
from convgrad._core.problem cimport SliceProblem
from convgrad._core.status cimport Verdict


cdef void check_slice_grad(
    Verdict* verdict, const convgrad_tensor* dy, const convgrad_tensor* dx, const convgrad_slice_options* given,
    SliceProblem* problem,
) noexcept nogil
