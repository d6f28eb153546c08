from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem


cdef convgrad_status run_correlate(convgrad_context* context, const CorrelateProblem* problem) noexcept nogil
