from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport PreluProblem


cdef convgrad_status run_prelu(convgrad_context* context, const PreluProblem* problem) noexcept nogil
