"""Checks the three convolution calls, and answers their shape queries."""

from convgrad.capi cimport CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_VALUE_ERROR, convgrad_default_conv_options
from convgrad._core.call cimport (
    NO_DEVICE, OPTIONAL, READ, SHAPE_ONLY, WRITE, Call, answer_shape, expect_no_overlap, open_call, take,
)
from convgrad._core.geometry cimport (
    Frame, as_filter, as_image, as_vector, choose_size, expect_channels, expect_filter, expect_window, input_shape,
    output_shape, resolve_conv, resolve_window,
)
from convgrad._core.problem cimport Geometry
from convgrad._core.status cimport close_verdict, expect_choice, open_verdict, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_sum_type_of, expect_type_of
from convgrad._core.versions cimport CONV_OPTIONS_SIZES


cdef convgrad_conv_options read_options(Verdict* verdict, const convgrad_conv_options* given) noexcept nogil:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    read_struct(verdict, "options", given, CONV_OPTIONS_SIZES, &options)
    expect_choice(verdict, "algorithm", options.algorithm, CONVGRAD_ALGORITHM_DIRECT)
    return options


cdef void resolve_forward(
    Verdict* verdict, const Operand* x, const Operand* w, const convgrad_conv_options* options, Frame* frame,
    Geometry* geometry,
) noexcept nogil:
    if not verdict.status:
        resolve_conv(verdict, "", x, w, &options.window, options.groups, options.layout, frame, geometry)


cdef void resolve_transposed(
    Verdict* verdict, const Operand* y, const Operand* w, const int64_t* size, const Operand* x,
    const convgrad_conv_options* options, Frame* frame, Geometry* geometry,
) noexcept nogil:
    """The spatial size of the result is `size`, else that of `x`, else the default."""
    cdef int64_t default_size[3]
    cdef const char* size_name = "size"
    cdef const int64_t* found
    cdef convgrad_shape wanted
    cdef int axis
    if verdict.status:
        return
    expect_filter(verdict, "", y, w, options.groups, options.layout, frame)
    if verdict.status:
        return
    expect_window(verdict, "", &options.window, frame.axes)
    expect_channels(verdict, "", y, w, options.groups, w.view.shape[0], frame)
    found = &y.view.shape[frame.first_spatial_axis]
    for axis in range(frame.axes):
        if found[axis] == 0:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "y has the spatial size %s; expected at least 1 on every axis",
                   shape_text(frame.axes, found).chars)
    if size == NULL and x != NULL and x.view.rank == y.view.rank:
        size = &x.view.shape[frame.first_spatial_axis]
        size_name = x.name
    elif size == NULL and not verdict.status:
        choose_size(verdict, &options.window, frame.axes, found, &w.view.shape[2], default_size)
        size = default_size
        size_name = "the default size"
    if verdict.status:
        return
    geometry.batch = y.view.shape[0]
    geometry.groups = options.groups
    geometry.out_channels = w.view.shape[0] // options.groups
    geometry.in_channels = w.view.shape[1]
    resolve_window(verdict, "", &options.window, frame.axes, size_name, size, w.name, &w.view.shape[2], geometry)
    wanted = output_shape(geometry, frame[0])
    for axis in range(y.view.rank):
        if y.view.shape[axis] != wanted.shape[axis]:
            refuse(verdict, CONVGRAD_VALUE_ERROR,
                   "y has shape %s; expected %s, which this stride, padding and dilation give for the spatial "
                   "size %s, taken from %s", shape_text(y.view.rank, y.view.shape).chars,
                   shape_text(wanted.ndim, wanted.shape).chars, shape_text(frame.axes, size).chars, size_name)


cdef convgrad_status conv_shape(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    cdef Call call
    cdef Frame frame
    cdef Geometry geometry
    open_call(&call, open_verdict(&verdict, context, NO_DEVICE))
    cdef Operand* image = take(&call, "x", x, SHAPE_ONLY)
    cdef Operand* filters = take(&call, "w", w, SHAPE_ONLY)
    cdef convgrad_conv_options options = read_options(&verdict, given)
    resolve_forward(&verdict, image, filters, &options, &frame, &geometry)
    if not verdict.status:
        answer_shape(&verdict, output_shape(&geometry, frame), image, shape)
    return close_verdict(&verdict, verdict.status)


cdef convgrad_status conv_transpose_shape(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    cdef Call call
    cdef Frame frame
    cdef Geometry geometry
    open_call(&call, open_verdict(&verdict, context, NO_DEVICE))
    cdef Operand* image = take(&call, "y", y, SHAPE_ONLY)
    cdef Operand* filters = take(&call, "w", w, SHAPE_ONLY)
    cdef convgrad_conv_options options = read_options(&verdict, given)
    resolve_transposed(&verdict, image, filters, size, NULL, &options, &frame, &geometry)
    if not verdict.status:
        answer_shape(&verdict, input_shape(&geometry, frame), image, shape)
    return close_verdict(&verdict, verdict.status)


cdef void expect_result(
    Call* call, const Operand* source, const Operand* w, const Operand* bias, const Operand* result,
    convgrad_shape shape, Frame frame,
) noexcept nogil:
    cdef Verdict* verdict = call.verdict
    expect_float(verdict, source)
    expect_type_of(verdict, w, source)
    expect_float(verdict, bias)
    expect_shape(verdict, bias, 1, &shape.shape[frame.channel_axis], "one value per channel of the result")
    expect_shape(verdict, result, shape.ndim, shape.shape, "the result's")
    expect_type_of(verdict, result, source)
    expect_no_overlap(call)


cdef void fill_problem(
    ConvProblem* problem, const Operand* x, const Operand* w, const Operand* bias, const Operand* y, Frame frame,
    const convgrad_conv_options* options,
) noexcept nogil:
    problem.x = as_image(&x.view, frame)
    problem.w = as_filter(&w.view)
    problem.y = as_image(&y.view, frame)
    problem.bias = as_vector(&bias.view)
    problem.direct_only = options.algorithm == CONVGRAD_ALGORITHM_DIRECT
    problem.accumulate = options.accumulate != 0


cdef void check_conv(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* given, ConvProblem* problem,
) noexcept nogil:
    cdef Call call
    cdef Frame frame
    open_call(&call, verdict)
    cdef Operand* image = take(&call, "x", x, READ)
    cdef Operand* filters = take(&call, "w", w, READ)
    cdef Operand* offsets = take(&call, "bias", bias, READ | OPTIONAL)
    cdef Operand* result = take(&call, "out", y, WRITE)
    cdef convgrad_conv_options options = read_options(verdict, given)
    resolve_forward(verdict, image, filters, &options, &frame, &problem.geometry)
    if not verdict.status:
        expect_result(&call, image, filters, offsets, result, output_shape(&problem.geometry, frame), frame)
    if not verdict.status:
        fill_problem(problem, image, filters, offsets, result, frame, &options)


cdef void check_conv_transpose(
    Verdict* verdict, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* given, ConvProblem* problem,
) noexcept nogil:
    cdef Call call
    cdef Frame frame
    open_call(&call, verdict)
    cdef Operand* image = take(&call, "y", y, READ)
    cdef Operand* filters = take(&call, "w", w, READ)
    cdef Operand* offsets = take(&call, "bias", bias, READ | OPTIONAL)
    cdef Operand* result = take(&call, "out", x, WRITE)
    cdef convgrad_conv_options options = read_options(verdict, given)
    resolve_transposed(verdict, image, filters, size, result, &options, &frame, &problem.geometry)
    if not verdict.status:
        expect_result(&call, image, filters, offsets, result, input_shape(&problem.geometry, frame), frame)
    if not verdict.status:
        fill_problem(problem, result, filters, offsets, image, frame, &options)


cdef Operand* take_factor(Call* call, const char* name, const convgrad_tensor* tensor, bint needed) noexcept nogil:
    """Takes x or w. One that is not needed may be a bare shape; if it has data, no result may overlap it."""
    cdef bint has_data = tensor != NULL and tensor.data != NULL
    cdef Operand* operand = take(call, name, tensor, READ if needed or has_data else SHAPE_ONLY)
    operand.view.present = operand.view.present and needed
    return operand


cdef void check_conv_grad(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* given, ConvGradProblem* problem,
) noexcept nogil:
    cdef Call call
    cdef Frame frame
    cdef convgrad_shape shape
    open_call(&call, verdict)
    cdef Operand* image = take_factor(&call, "x", x, dw != NULL)
    cdef Operand* filters = take_factor(&call, "w", w, dx != NULL)
    cdef Operand* upstream = take(&call, "dy", dy, READ)
    cdef Operand* image_grad = take(&call, 'out for "x"', dx, WRITE | OPTIONAL)
    cdef Operand* filters_grad = take(&call, 'out for "w"', dw, WRITE | OPTIONAL)
    cdef Operand* bias_grad = take(&call, 'out for "bias"', dbias, WRITE | OPTIONAL)
    cdef convgrad_conv_options options = read_options(verdict, given)
    resolve_forward(verdict, image, filters, &options, &frame, &problem.geometry)
    if verdict.status:
        return

    shape = output_shape(&problem.geometry, frame)
    expect_shape(verdict, upstream, shape.ndim, shape.shape, "that of the convolution's output")
    expect_shape(verdict, image_grad, image.view.rank, image.view.shape, "that of x")
    expect_shape(verdict, filters_grad, filters.view.rank, filters.view.shape, "that of w")
    expect_shape(verdict, bias_grad, 1, filters.view.shape, "one value per output channel")
    expect_float(verdict, upstream)
    expect_type_of(verdict, image, upstream)
    expect_type_of(verdict, filters, upstream)
    expect_type_of(verdict, image_grad, upstream)
    expect_sum_type_of(verdict, filters_grad, upstream)
    expect_sum_type_of(verdict, bias_grad, upstream)
    expect_no_overlap(&call)
    if verdict.status:
        return

    problem.x = as_image(&image.view, frame)
    problem.w = as_filter(&filters.view)
    problem.dy = as_image(&upstream.view, frame)
    problem.dx = as_image(&image_grad.view, frame)
    problem.dw = as_filter(&filters_grad.view)
    problem.dbias = as_vector(&bias_grad.view)
    problem.direct_only = options.algorithm == CONVGRAD_ALGORITHM_DIRECT
    problem.accumulate = options.accumulate != 0
