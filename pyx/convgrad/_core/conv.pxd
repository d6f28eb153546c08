from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_context, convgrad_conv_options, convgrad_shape, convgrad_status, convgrad_tensor
from convgrad._core.problem cimport ConvGradProblem, ConvProblem
from convgrad._core.status cimport Verdict


cdef convgrad_status conv_shape(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil

# `size` is x's spatial size. NULL asks for the smallest that fits, or y's times the stride for "same".
cdef convgrad_status conv_transpose_shape(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil

cdef void check_conv(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* given, ConvProblem* problem,
) noexcept nogil

# A NULL `size` stands for x's.
cdef void check_conv_transpose(
    Verdict* verdict, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* given, ConvProblem* problem,
) noexcept nogil

cdef void check_conv_grad(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* given, ConvGradProblem* problem,
) noexcept nogil
