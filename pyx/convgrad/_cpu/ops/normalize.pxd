from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport NormProblem


cdef convgrad_status run_norm(convgrad_context* context, const NormProblem* problem, bint backward) noexcept nogil
