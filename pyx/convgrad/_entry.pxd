# Every operation on the CPU. convgrad.h describes the arguments.
from libc.stdint cimport int64_t

from convgrad.capi cimport (
    convgrad_branch, convgrad_columns_options, convgrad_context, convgrad_conv_options, convgrad_prelu_options,
    convgrad_slice_options, convgrad_status, convgrad_tensor, convgrad_unit_options,
)


cdef convgrad_status conv(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* options,
) noexcept nogil

cdef convgrad_status conv_transpose(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* options,
) noexcept nogil

cdef convgrad_status conv_grad(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* options,
) noexcept nogil

cdef convgrad_status vol2col(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* options,
) noexcept nogil

cdef convgrad_status col2vol(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* options,
) noexcept nogil

cdef convgrad_status slice_grad(
    convgrad_context* context, const convgrad_tensor* dy, const convgrad_tensor* dx,
    const convgrad_slice_options* options,
) noexcept nogil

cdef convgrad_status prelu(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* y,
    const convgrad_prelu_options* options,
) noexcept nogil

cdef convgrad_status prelu_grad(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dalpha, const convgrad_prelu_options* options,
) noexcept nogil

cdef convgrad_status resnet_unit(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut, const convgrad_tensor* z,
    const convgrad_tensor* y, const convgrad_tensor* mask, const convgrad_unit_options* options,
) noexcept nogil

cdef convgrad_status resnet_unit_grad(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* mask, const convgrad_tensor* dy, const convgrad_tensor* dz,
    const convgrad_unit_options* options,
) noexcept nogil
