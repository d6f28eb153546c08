"""Check, then run on the CPU. Nothing here needs the GIL."""

from libc.string cimport memset

from convgrad.capi cimport CONVGRAD_DEVICE_CPU
from convgrad._core.columns cimport check_col2vol, check_vol2col
from convgrad._core.conv cimport check_conv, check_conv_grad, check_conv_transpose
from convgrad._core.prelu cimport check_prelu, check_prelu_grad
from convgrad._core.problem cimport (
    ColumnsProblem, ConvGradProblem, ConvProblem, PreluProblem, SliceProblem, UnitProblem,
)
from convgrad._core.slices cimport check_slice_grad
from convgrad._core.unit cimport check_unit, check_unit_grad
from convgrad._cpu.ops.col2vol cimport run_col2vol
from convgrad._cpu.ops.vol2col cimport run_vol2col
from convgrad._cpu.ops.conv cimport run_conv, run_conv_grad, run_conv_transpose
from convgrad._cpu.ops.prelu cimport run_prelu
from convgrad._cpu.ops.slices cimport run_slice_grad
from convgrad._cpu.ops.unit cimport run_unit
from convgrad._cpu.ops.unit_grad cimport run_unit_grad


cdef convgrad_context* or_default(convgrad_context* context, convgrad_context* spare) noexcept nogil:
    if context != NULL:
        return context
    memset(spare, 0, sizeof(convgrad_context))
    spare.size = sizeof(convgrad_context)
    return spare


cdef convgrad_status conv(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef ConvProblem problem
    cdef convgrad_status status = check_conv(context, CONVGRAD_DEVICE_CPU, x, w, bias, y, options, &problem)
    if status:
        return status
    return run_conv(or_default(context, &spare), &problem)


cdef convgrad_status conv_transpose(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef ConvProblem problem
    cdef convgrad_status status = check_conv_transpose(
        context, CONVGRAD_DEVICE_CPU, y, w, size, bias, x, options, &problem
    )
    if status:
        return status
    return run_conv_transpose(or_default(context, &spare), &problem)


cdef convgrad_status conv_grad(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef ConvGradProblem problem
    cdef convgrad_status status = check_conv_grad(
        context, CONVGRAD_DEVICE_CPU, x, w, dy, dx, dw, dbias, options, &problem
    )
    if status or (dx == NULL and dw == NULL and dbias == NULL):
        return status
    return run_conv_grad(or_default(context, &spare), &problem)


cdef convgrad_status vol2col(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef ColumnsProblem problem
    cdef convgrad_status status = check_vol2col(context, CONVGRAD_DEVICE_CPU, vol, kernel, col, options, &problem)
    if status:
        return status
    return run_vol2col(or_default(context, &spare), &problem)


cdef convgrad_status col2vol(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef ColumnsProblem problem
    cdef convgrad_status status = check_col2vol(context, CONVGRAD_DEVICE_CPU, col, size, vol, options, &problem)
    if status:
        return status
    return run_col2vol(or_default(context, &spare), &problem)


cdef convgrad_status slice_grad(
    convgrad_context* context, const convgrad_tensor* dy, const convgrad_tensor* dx,
    const convgrad_slice_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef SliceProblem problem
    cdef convgrad_status status = check_slice_grad(context, CONVGRAD_DEVICE_CPU, dy, dx, options, &problem)
    if status:
        return status
    return run_slice_grad(or_default(context, &spare), &problem)


cdef convgrad_status prelu(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* y,
    const convgrad_prelu_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef PreluProblem problem
    cdef convgrad_status status = check_prelu(context, CONVGRAD_DEVICE_CPU, x, alpha, y, options, &problem)
    if status:
        return status
    return run_prelu(or_default(context, &spare), &problem)


cdef convgrad_status prelu_grad(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* alpha, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dalpha, const convgrad_prelu_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef PreluProblem problem
    cdef convgrad_status status = check_prelu_grad(
        context, CONVGRAD_DEVICE_CPU, x, alpha, dy, dx, dalpha, options, &problem
    )
    if status or (dx == NULL and dalpha == NULL):
        return status
    return run_prelu(or_default(context, &spare), &problem)


cdef convgrad_status resnet_unit(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut, const convgrad_tensor* z,
    const convgrad_tensor* y, const convgrad_tensor* mask, const convgrad_unit_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef UnitProblem problem
    cdef convgrad_status status = check_unit(
        context, CONVGRAD_DEVICE_CPU, main, shortcut, z, y, mask, options, &problem
    )
    if status:
        return status
    return run_unit(or_default(context, &spare), &problem)


cdef convgrad_status resnet_unit_grad(
    convgrad_context* context, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* mask, const convgrad_tensor* dy, const convgrad_tensor* dz,
    const convgrad_unit_options* options,
) noexcept nogil:
    cdef convgrad_context spare
    cdef UnitProblem problem
    cdef convgrad_status status = check_unit_grad(
        context, CONVGRAD_DEVICE_CPU, main, shortcut, mask, dy, dz, options, &problem
    )
    if status:
        return status
    return run_unit_grad(or_default(context, &spare), &problem)
