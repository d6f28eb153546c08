"""Resolves a window over an image, and lifts images of any rank and layout to three spatial axes."""

from convgrad.capi cimport (
    CONVGRAD_CHANNELS_FIRST, CONVGRAD_CHANNELS_LAST, CONVGRAD_PAD_WRAP, CONVGRAD_PAD_ZEROS, CONVGRAD_VALUE_ERROR,
)
from convgrad._core.padding cimport shorten_padding
from convgrad._core.problem cimport Axis
from convgrad._core.status cimport expect_choice, refuse, shape_text


cdef int64_t OPTION_LIMIT = <int64_t>1 << 31
cdef int64_t LENGTH_LIMIT = <int64_t>1 << 62  # leaves room to add padding and a stride
cdef int64_t TERM_LIMIT = <int64_t>1 << 61  # two such terms add up without wrapping


cdef Frame frame_of(int axes, bint batched, int64_t layout) noexcept nogil:
    cdef int leading = 1 if batched else 0
    if layout == CONVGRAD_CHANNELS_LAST:
        return Frame(axes, batched, leading + axes, leading)
    return Frame(axes, batched, leading, leading + 1)


cdef void expect_option(
    Verdict* verdict, const char* owner, const char* name, int axis, int64_t value, int least
) noexcept nogil:
    if not least <= value < OPTION_LIMIT:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s%s is %lld on spatial axis %d; expected at least %d and under 2^31",
               owner, name, value, axis, least)


cdef void expect_window(Verdict* verdict, const char* owner, const convgrad_window* window, int axes) noexcept nogil:
    cdef int axis
    for axis in range(axes):
        expect_option(verdict, owner, "stride", axis, window.stride[axis], 1)
        expect_option(verdict, owner, "dilation", axis, window.dilation[axis], 1)
        if not window.same:
            expect_option(verdict, owner, "padding", axis, window.before[axis], 0)
            expect_option(verdict, owner, "padding", axis, window.after[axis], 0)


cdef void resolve_window(
    Verdict* verdict, const char* owner, const convgrad_window* window, int axes,
    const char* input_name, const int64_t* input, const char* kernel_name, const int64_t* kernel, Geometry* geometry,
) noexcept nogil:
    cdef int64_t stride, dilation, before, after, span, padding
    cdef int axis
    expect_window(verdict, owner, window, axes)
    geometry.border.mode = CONVGRAD_PAD_ZEROS
    for axis in range(3):
        geometry.axis[axis] = Axis(input=1, output=1, kernel=1, stride=1, dilation=1, before=0)
    for axis in range(axes):
        stride, dilation = window.stride[axis], window.dilation[axis]
        before, after = window.before[axis], window.after[axis]
        if not 0 <= input[axis] < LENGTH_LIMIT:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has the spatial size %s; expected lengths from 0 and under 2^62",
                   input_name, shape_text(axes, input).chars)
        if kernel[axis] < 1:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has the kernel size %s; expected at least 1 on every axis",
                   kernel_name, shape_text(axes, kernel).chars)
        if verdict.status:
            return
        span = min(kernel[axis] - 1, (LENGTH_LIMIT + 4 * OPTION_LIMIT) // dilation) * dilation + 1
        if window.same:
            padding = max(((input[axis] + stride - 1) // stride - 1) * stride - input[axis] + span, 0)
            before = padding // 2
            after = padding - before
            expect_option(verdict, owner, 'padding for "same"', axis, after, 0)
        if span > input[axis] + before + after:
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "%s has a kernel size of %lld at dilation %lld on spatial axis %d, which is larger than the padded "
                   "input; expected it to fit %s's length of %lld with padding (%lld, %lld)",
                   kernel_name, kernel[axis], dilation, axis, input_name, input[axis], before, after)
        if verdict.status:
            return
        geometry.axis[3 - axes + axis] = Axis(
            input=input[axis], output=(input[axis] + before + after - span) // stride + 1, kernel=kernel[axis],
            stride=stride, dilation=dilation, before=before,
        )


cdef inline int64_t reach_of(const Axis* conv) noexcept nogil:
    return (conv.output - 1) * conv.stride + (conv.kernel - 1) * conv.dilation + 1


cdef void take_border(Verdict* verdict, int64_t mode, Geometry* geometry) noexcept nogil:
    cdef Axis* conv
    cdef int axis
    if not CONVGRAD_PAD_ZEROS <= mode <= CONVGRAD_PAD_WRAP:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "padding_mode is %lld; expected 0 to %d", mode, <int>CONVGRAD_PAD_WRAP)
    if verdict.status or mode == CONVGRAD_PAD_ZEROS:
        return
    for axis in range(3):
        conv = &geometry.axis[axis]
        if conv.input == 0:
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "the image has a spatial axis of length 0; expected cells for this padding_mode to repeat")
        if conv.before or reach_of(conv) > conv.input:
            geometry.border.mode = mode
    for axis in range(3 if geometry.border.mode else 0):
        conv = &geometry.axis[axis]
        shorten_padding(conv, mode)
        geometry.border.before[axis], geometry.border.size[axis] = conv.before, conv.input
        conv.input, conv.before = max(conv.before + conv.input, reach_of(conv)), 0


cdef void choose_size(
    Verdict* verdict, const convgrad_window* window, int axes, const int64_t* output, const int64_t* kernel,
    int64_t* size,
) noexcept nogil:
    cdef int axis
    for axis in range(axes):
        if output[axis] > TERM_LIMIT // window.stride[axis] or kernel[axis] > TERM_LIMIT // window.dilation[axis]:
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "y has the spatial size %s, which gives too large a result; expected under 2^63 bytes",
                   shape_text(axes, output).chars)
        elif window.same:
            size[axis] = output[axis] * window.stride[axis]
        else:
            size[axis] = (output[axis] - 1) * window.stride[axis] + (kernel[axis] - 1) * window.dilation[axis] + 1
            size[axis] = max(size[axis] - window.before[axis] - window.after[axis], 0)


cdef const char* both_axes(const Frame* frame) noexcept nogil:
    """The index that gives a bare image a batch and a channel axis."""
    if frame.channel_axis == 1:
        return "None, None"
    return "None, ..., None"


cdef void expect_filter(
    Verdict* verdict, const char* owner, const Operand* image, const Operand* w, int64_t groups, int64_t layout,
    Frame* frame,
) noexcept nogil:
    cdef const int64_t* shape = &w.view.shape[0]
    expect_choice(verdict, "layout", layout, CONVGRAD_CHANNELS_LAST)
    frame[0] = frame_of(image.view.rank - 2, True, layout)
    if not 1 <= frame.axes <= 3:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has shape %s; expected a batch, a channel and 1 to 3 spatial axes",
               image.name, shape_text(image.view.rank, image.view.shape).chars)
    elif image.view.rank < w.view.rank <= 5:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has shape %s; expected a batch, a channel and %d spatial axes for %s of shape %s: "
               "add what is missing, as in %s[None] for the batch, or %s[%s] for both",
               image.name, shape_text(image.view.rank, image.view.shape).chars, w.view.rank - 2, w.name,
               shape_text(w.view.rank, shape).chars, image.name, image.name, both_axes(frame))
    elif w.view.rank != image.view.rank:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has shape %s; expected [C_out, C_in / groups, *kernel], with %d axes like %s, which has a batch "
               "and a channel axis: a bare kernel goes in as %s[None, None]",
               w.name, shape_text(w.view.rank, shape).chars, image.view.rank, image.name, w.name)
    elif shape[0] == 0 or shape[1] == 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has shape %s; expected at least one output and one input channel",
               w.name, shape_text(w.view.rank, shape).chars)
    elif groups < 1 or shape[0] % groups != 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%sgroups is %lld; expected a positive divisor of the %lld output channels of %s",
               owner, groups, shape[0], w.name)


cdef void expect_channels(
    Verdict* verdict, const char* owner, const Operand* image, const Operand* w, int64_t groups, int64_t channels,
    const Frame* frame,
) noexcept nogil:
    if image.view.shape[frame.channel_axis] != channels:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s has shape %s, with %lld channels on axis %d; expected %lld channels for %s of shape %s and "
               "%sgroups=%lld. Without a batch and a channel axis, an image goes in as %s[%s] and a kernel as "
               "%s[None, None]",
               image.name, shape_text(image.view.rank, image.view.shape).chars, image.view.shape[frame.channel_axis],
               frame.channel_axis, channels, w.name, shape_text(w.view.rank, w.view.shape).chars, owner, groups,
               image.name, both_axes(frame), w.name)


cdef void resolve_conv(
    Verdict* verdict, const char* owner, const Operand* x, const Operand* w, const convgrad_window* window,
    int64_t groups, int64_t layout, Frame* frame, Geometry* geometry,
) noexcept nogil:
    expect_filter(verdict, owner, x, w, groups, layout, frame)
    if verdict.status:
        return
    geometry.batch = x.view.shape[0]
    geometry.groups = groups
    geometry.out_channels = w.view.shape[0] // groups
    geometry.in_channels = w.view.shape[1]
    expect_channels(verdict, owner, x, w, groups, groups * geometry.in_channels, frame)
    resolve_window(verdict, owner, window, frame.axes, x.name, &x.view.shape[frame.first_spatial_axis],
                   w.name, &w.view.shape[2], geometry)


cdef convgrad_shape input_shape(const Geometry* geometry, Frame frame) noexcept nogil:
    cdef convgrad_shape result
    cdef int axis
    result.ndim = frame.axes + (2 if frame.batched else 1)
    result.shape[0] = geometry.batch
    result.shape[frame.channel_axis] = geometry.groups * geometry.in_channels
    for axis in range(frame.axes):
        result.shape[frame.first_spatial_axis + axis] = geometry.axis[3 - frame.axes + axis].input
    return result


cdef convgrad_shape output_shape(const Geometry* geometry, Frame frame) noexcept nogil:
    cdef convgrad_shape result = input_shape(geometry, frame)
    cdef int axis
    result.shape[frame.channel_axis] = geometry.groups * geometry.out_channels
    for axis in range(frame.axes):
        result.shape[frame.first_spatial_axis + axis] = geometry.axis[3 - frame.axes + axis].output
    return result


cdef inline void lift_axis(const View* view, int axis, Image* image, int lifted) noexcept nogil:
    image.shape[lifted] = view.shape[axis]
    image.step[lifted] = view.step[axis]


cdef Image as_image(const View* view, Frame frame) noexcept nogil:
    cdef Image image
    cdef int axis
    image.present = view.present
    image.data = view.data
    image.kind = view.kind
    for axis in range(5):
        image.shape[axis] = 1
        image.step[axis] = 0
    if view.present:
        if frame.batched:
            lift_axis(view, 0, &image, 0)
        lift_axis(view, frame.channel_axis, &image, 1)
        for axis in range(frame.axes):
            lift_axis(view, frame.first_spatial_axis + axis, &image, 5 - frame.axes + axis)
    return image


cdef Image as_filter(const View* view) noexcept nogil:
    return as_image(view, frame_of(view.rank - 2, True, CONVGRAD_CHANNELS_FIRST))


cdef Vector as_vector(const View* view) noexcept nogil:
    return Vector(view.present, view.data, view.kind, view.step[0] if view.present else 0)
