from convgrad.capi cimport convgrad_norm, convgrad_tensor, convgrad_unit_options
from convgrad._core.problem cimport NormProblem
from convgrad._core.status cimport Verdict


cdef void check_normalize(
    Verdict* verdict, bint backward, const convgrad_norm* given, const convgrad_tensor* z,
    const convgrad_tensor* y_or_dy, const convgrad_tensor* dz, const convgrad_tensor* mask,
    const convgrad_unit_options* options, NormProblem* problem,
) noexcept nogil
