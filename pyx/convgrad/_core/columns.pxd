from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_columns_options, convgrad_shape, convgrad_tensor
from convgrad._core.problem cimport ColumnsProblem
from convgrad._core.status cimport Verdict


# For vol2col, whose `lengths` are the kernel's, or if it `folds` for col2vol, whose `lengths` are the volume's.
cdef void query_shape(
    Verdict* verdict, bint folds, const convgrad_tensor* source, const int64_t* lengths,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil

cdef void check_columns(
    Verdict* verdict, bint folds, const convgrad_tensor* source, const int64_t* lengths, const convgrad_tensor* target,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil
