from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_conv_options, convgrad_shape, convgrad_tensor
from convgrad._core.problem cimport ConvGradProblem, ConvProblem
from convgrad._core.status cimport Verdict


# As check_conv, but a NULL `size` asks for the smallest that fits, or y's times the stride for "same".
cdef void query_shape(
    Verdict* verdict, bint transposed, const convgrad_tensor* source, const convgrad_tensor* w, const int64_t* size,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil

# From x to y, or if `transposed` from y to x. Only then is `size` read, and NULL stands for x's.
cdef void check_conv(
    Verdict* verdict, bint transposed, const convgrad_tensor* source, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* target, const convgrad_conv_options* given,
    ConvProblem* problem,
) noexcept nogil

cdef void check_conv_grad(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* given, ConvGradProblem* problem,
) noexcept nogil
