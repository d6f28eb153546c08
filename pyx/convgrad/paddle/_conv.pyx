"""Convolutions, their transposes, and the gradients of both.

A convolution goes from x to y, and so a transposed one from y to x: its gradient is given dx, and returns dy and dw.
Paddle's filters have convgrad's order of axes in both, whatever the data format.
"""

from libc.stdint cimport int32_t, int64_t

from convgrad._paddle_conventions cimport PaddingRule, padding_rule
from convgrad.capi cimport (
    CONVGRAD_CHANNELS_LAST, convgrad_conv_options, convgrad_default_conv_options, convgrad_tensor, convgrad_window,
)
from convgrad.paddle._call cimport (
    DILATIONS, DW, DX, DY, GROUPS, PADDING_ALGORITHM, PADDINGS, STRIDES, W, X, Y, allocate, argument, decline, read,
    read_layout, read_plain_layout,
)
from convgrad.paddle._capi cimport PD_List


cdef inline int64_t entry(PD_List ints, size_t index) noexcept nogil:
    return (<const int32_t*>ints.data)[index]


cdef convgrad_conv_options read_options(Call* call, const convgrad_tensor* w, int layout) noexcept nogil:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    cdef PaddingRule rule = padding_rule(argument(call, PADDING_ALGORITHM).text)
    cdef PD_List strides = argument(call, STRIDES).ints, dilations = argument(call, DILATIONS).ints
    cdef PD_List paddings = argument(call, PADDINGS).ints  # one for each axis, or a before and an after for each
    cdef size_t axes = strides.size, axis
    options.groups, options.layout, options.algorithm = argument(call, GROUPS).integer, layout, call.algorithm
    if not rule.is_known:
        decline(call, "the padding algorithm is not one of Paddle's")
    if w.ndim not in (4, 5) or not w.ndim - 2 == <int>axes == <int>dilations.size:
        decline(call, "the strides and dilations do not have an entry for each of the filter's 2 or 3 spatial axes")
    if paddings.size not in (axes, 2 * axes):
        decline(call, "the paddings do not have one or two entries for each axis")
    if call.status:
        return options
    options.window.same = rule.is_same
    for axis in range(axes):
        options.window.stride[axis] = entry(strides, axis)
        if rule.uses_dilations:
            options.window.dilation[axis] = entry(dilations, axis)
        if rule.uses_paddings:
            options.window.before[axis] = entry(paddings, axis if paddings.size == axes else 2 * axis)
            options.window.after[axis] = entry(paddings, axis if paddings.size == axes else 2 * axis + 1)
    return options


cdef convgrad_conv_options read_transposed_options(Call* call, const convgrad_tensor* y,
                                                   const convgrad_tensor* w) noexcept nogil:
    # Under "SAME" Paddle pads x as a convolution would pad an image of y's size, and not one of x's own.
    cdef convgrad_conv_options options = read_options(call, w, read_plain_layout(call))
    cdef convgrad_window* window = &options.window
    cdef int first_axis = 1 if options.layout == CONVGRAD_CHANNELS_LAST else 2
    cdef int64_t size, stride, padding
    cdef int axis
    if call.status or not window.same or y.ndim != w.ndim:
        return options
    window.same = False
    for axis in range(w.ndim - 2):
        size, stride = y.shape[first_axis + axis], max(window.stride[axis], 1)
        padding = max((size - 1) // stride * stride + w.shape[2 + axis] - size, 0)
        window.before[axis], window.after[axis] = padding // 2, padding - padding // 2
    return options


cdef void run_conv(Call* call) noexcept nogil:
    x, w = read(call, X), read(call, W)
    cdef convgrad_conv_options options = read_options(call, w, read_layout(call))
    y = allocate(call, Y)
    if not call.status:
        call.status = call.api.conv(&call.context, x, w, NULL, y, &options)


cdef void run_conv_grad(Call* call) noexcept nogil:
    x, w, dy = read(call, X), read(call, W), read(call, DY)
    cdef convgrad_conv_options options = read_options(call, w, read_layout(call))
    dx, dw = allocate(call, DX), allocate(call, DW)
    if not call.status and (dx or dw):
        call.status = call.api.conv_grad(&call.context, x, w, dy, dx, dw, NULL, &options)


cdef void run_conv_transpose(Call* call) noexcept nogil:
    # Paddle has already turned `output_size` and `output_padding` into the shape of x.
    y, w = read(call, Y), read(call, W)
    cdef convgrad_conv_options options = read_transposed_options(call, y, w)
    x = allocate(call, X)
    if not call.status:
        call.status = call.api.conv_transpose(&call.context, y, w, NULL, NULL, x, &options)


cdef void run_conv_transpose_grad(Call* call) noexcept nogil:
    # The loss is <dx, conv_transpose(y, w)>, which is <conv(dx, w), y>.
    y, w, dx = read(call, Y), read(call, W), read(call, DX)
    cdef convgrad_conv_options options = read_transposed_options(call, y, w)
    dy, dw = allocate(call, DY), allocate(call, DW)
    if not call.status and dy:
        call.status = call.api.conv(&call.context, dx, w, NULL, dy, &options)
    if not call.status and dw:
        call.status = call.api.conv_grad(&call.context, dx, w, y, NULL, dw, NULL, &options)
