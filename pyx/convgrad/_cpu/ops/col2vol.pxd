from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport ColumnsProblem


cdef convgrad_status run_col2vol(convgrad_context* context, const ColumnsProblem* problem) noexcept nogil
