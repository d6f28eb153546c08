from convgrad.capi cimport convgrad_prelu_options, convgrad_tensor
from convgrad._core.problem cimport PreluProblem
from convgrad._core.status cimport Verdict


# Going forward, `dy` and `dalpha` are NULL.
cdef void check_prelu(
    Verdict* verdict, bint backward, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* dy,
    const convgrad_tensor* y_or_dx, const convgrad_tensor* dalpha, const convgrad_prelu_options* given,
    PreluProblem* problem,
) noexcept nogil
