from libc.stdint cimport int32_t, int64_t

from convgrad.capi cimport (
    convgrad_columns_options, convgrad_context, convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._core.problem cimport ColumnsProblem


# `kernel` and `size` have options.axes entries.
cdef convgrad_status vol2col_shape(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel,
    const convgrad_columns_options* options, convgrad_shape* shape,
) noexcept nogil

cdef convgrad_status col2vol_shape(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size,
    const convgrad_columns_options* options, convgrad_shape* shape,
) noexcept nogil

cdef convgrad_status check_vol2col(
    convgrad_context* context, int32_t device, const convgrad_tensor* vol, const int64_t* kernel,
    const convgrad_tensor* col, const convgrad_columns_options* options, ColumnsProblem* problem,
) noexcept nogil

cdef convgrad_status check_col2vol(
    convgrad_context* context, int32_t device, const convgrad_tensor* col, const int64_t* size,
    const convgrad_tensor* vol, const convgrad_columns_options* options, ColumnsProblem* problem,
) noexcept nogil
