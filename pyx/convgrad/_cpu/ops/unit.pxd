from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport UnitProblem


cdef convgrad_status run_unit(convgrad_context* context, const UnitProblem* problem) noexcept nogil
cdef convgrad_status run_unit_grad(convgrad_context* context, const UnitProblem* problem) noexcept nogil
