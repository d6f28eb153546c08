from libc.stdint cimport int64_t

from convgrad.capi cimport (
    convgrad_columns_options, convgrad_context, convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._core.problem cimport ColumnsProblem
from convgrad._core.status cimport Verdict


# `kernel` and `size` have given.axes entries.
cdef convgrad_status vol2col_shape(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil

cdef convgrad_status col2vol_shape(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil

cdef void check_vol2col(
    Verdict* verdict, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil

cdef void check_col2vol(
    Verdict* verdict, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil
