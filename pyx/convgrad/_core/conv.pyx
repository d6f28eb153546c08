"""Checks the three convolution calls, and answers their shape queries."""

from convgrad.capi cimport (
    CONVGRAD_ACT_NONE, CONVGRAD_ACT_PRELU, CONVGRAD_ALGORITHM_FAST, CONVGRAD_VALUE_ERROR,
    convgrad_default_conv_options,
)
from convgrad._core.call cimport (
    OPTIONAL, PARAMETER, READ, SHAPE_ONLY, WRITE, OperandList, allow_in_place, answer_shape, begin_operands,
    expect_no_overlap, take,
)
from convgrad._core.geometry cimport (
    Frame, as_filter, as_image, as_vector, choose_size, expect_channels, expect_filter, expect_window, input_shape,
    output_shape, resolve_conv, resolve_window, take_border,
)
from convgrad._core.problem cimport Geometry
from convgrad._core.status cimport expect_activation, expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_sum_type_of, expect_type_of


cdef convgrad_conv_options read_options(Verdict* verdict, const convgrad_conv_options* given) noexcept nogil:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    read_struct(verdict, "options", given, &options, sizeof(options))
    expect_choice(verdict, "algorithm", options.algorithm, CONVGRAD_ALGORITHM_FAST)
    expect_activation(verdict, options.activation, options.slope)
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


cdef void query_shape(
    Verdict* verdict, bint transposed, const convgrad_tensor* source, const convgrad_tensor* w, const int64_t* size,
    const convgrad_conv_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef OperandList call
    cdef Frame frame
    cdef Geometry geometry
    begin_operands(&call, verdict)
    cdef Operand* image = take(&call, b"y" if transposed else b"x", source, SHAPE_ONLY)
    cdef Operand* filters = take(&call, "w", w, SHAPE_ONLY)
    cdef convgrad_conv_options options = read_options(verdict, given)
    if transposed:
        resolve_transposed(verdict, image, filters, size, NULL, &options, &frame, &geometry)
    else:
        resolve_forward(verdict, image, filters, &options, &frame, &geometry)
    if not verdict.status:
        answer_shape(verdict, (input_shape if transposed else output_shape)(&geometry, frame), image, shape)


cdef void check_conv(
    Verdict* verdict, bint transposed, const convgrad_tensor* source, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* target, const convgrad_conv_options* given,
    ConvProblem* problem,
) noexcept nogil:
    cdef OperandList call
    cdef Frame frame
    cdef convgrad_shape shape
    begin_operands(&call, verdict)
    cdef Operand* image = take(&call, b"y" if transposed else b"x", source, READ)
    cdef Operand* filters = take(&call, "w", w, PARAMETER)
    cdef Operand* offsets = take(&call, "bias", bias, PARAMETER | OPTIONAL)
    cdef Operand* result = take(&call, "out", target, WRITE)
    cdef convgrad_conv_options options = read_options(verdict, given)
    cdef Operand* added = take(&call, "added", options.added, READ | OPTIONAL)
    cdef bint is_prelu = options.activation == CONVGRAD_ACT_PRELU
    cdef Operand* alpha = take(&call, "alpha", options.alpha if is_prelu else NULL,
                               PARAMETER if is_prelu else OPTIONAL)
    if options.accumulate and options.activation != CONVGRAD_ACT_NONE:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set together with an activation; expected only one")
    if transposed:
        resolve_transposed(verdict, image, filters, size, result, &options, &frame, &problem.geometry)
    else:
        resolve_forward(verdict, image, filters, &options, &frame, &problem.geometry)
    if verdict.status:
        return

    shape = input_shape(&problem.geometry, frame) if transposed else output_shape(&problem.geometry, frame)
    expect_float(verdict, image)
    expect_type_of(verdict, filters, image)
    expect_float(verdict, offsets)
    expect_shape(verdict, offsets, 1, &shape.shape[frame.channel_axis], "one value per channel of the result")
    expect_shape(verdict, result, shape.ndim, shape.shape, "the result's")
    expect_type_of(verdict, result, image)
    expect_shape(verdict, added, shape.ndim, shape.shape, "the result's")
    expect_type_of(verdict, added, image)
    expect_float(verdict, alpha)
    expect_shape(verdict, alpha, 1, &shape.shape[frame.channel_axis], "one value per channel of the result")
    if not verdict.status:
        allow_in_place(result, added)
    expect_no_overlap(&call)
    take_border(verdict, options.padding_mode, &problem.geometry)
    if verdict.status:
        return

    problem.x = as_image(&result.view if transposed else &image.view, frame)
    problem.w = as_filter(&filters.view)
    problem.y = as_image(&image.view if transposed else &result.view, frame)
    problem.bias, problem.alpha = as_vector(&offsets.view), as_vector(&alpha.view)
    problem.added = as_image(&added.view, frame)
    problem.activation, problem.slope = <int>options.activation, options.slope
    problem.algorithm = options.algorithm
    problem.accumulate = options.accumulate != 0


cdef Operand* take_factor(OperandList* call, const char* name, const convgrad_tensor* tensor, int use,
                          bint needed) noexcept nogil:
    """Takes x or w. One that is not needed may be a bare shape; if it has data, no result may overlap it."""
    cdef bint has_data = tensor != NULL and tensor.data != NULL
    cdef Operand* operand = take(call, name, tensor, use if needed or has_data else SHAPE_ONLY)
    operand.view.present = operand.view.present and needed
    return operand


cdef void check_conv_grad(
    Verdict* verdict, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* given, ConvGradProblem* problem,
) noexcept nogil:
    cdef OperandList call
    cdef Frame frame
    cdef convgrad_shape shape
    begin_operands(&call, verdict)
    cdef Operand* image = take_factor(&call, "x", x, READ, dw != NULL)
    cdef Operand* filters = take_factor(&call, "w", w, PARAMETER, dx != NULL)
    cdef Operand* upstream = take(&call, "dy", dy, READ)
    cdef Operand* image_grad = take(&call, 'out for "x"', dx, WRITE | OPTIONAL)
    cdef Operand* filters_grad = take(&call, 'out for "w"', dw, WRITE | OPTIONAL)
    cdef Operand* bias_grad = take(&call, 'out for "bias"', dbias, WRITE | OPTIONAL)
    cdef convgrad_conv_options options = read_options(verdict, given)
    cdef Operand* added = take(&call, "added", options.added, READ | OPTIONAL)
    if options.activation != CONVGRAD_ACT_NONE:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "activation is %lld; expected none, and a dy that has already passed through its derivative",
               options.activation)
    resolve_forward(verdict, image, filters, &options, &frame, &problem.geometry)
    if verdict.status:
        return

    shape = output_shape(&problem.geometry, frame)
    expect_shape(verdict, upstream, shape.ndim, shape.shape, "that of the convolution's output")
    expect_shape(verdict, image_grad, image.view.rank, image.view.shape, "that of x")
    expect_shape(verdict, added, image.view.rank, image.view.shape, "that of x")
    expect_shape(verdict, filters_grad, filters.view.rank, filters.view.shape, "that of w")
    expect_shape(verdict, bias_grad, 1, filters.view.shape, "one value per output channel")
    expect_float(verdict, upstream)
    expect_type_of(verdict, image, upstream)
    expect_type_of(verdict, filters, upstream)
    expect_type_of(verdict, image_grad, upstream)
    expect_type_of(verdict, added, upstream)
    expect_sum_type_of(verdict, filters_grad, upstream)
    expect_sum_type_of(verdict, bias_grad, upstream)
    expect_no_overlap(&call)
    take_border(verdict, options.padding_mode, &problem.geometry)
    if verdict.status:
        return

    problem.x = as_image(&image.view, frame)
    problem.w = as_filter(&filters.view)
    problem.dy = as_image(&upstream.view, frame)
    problem.dx = as_image(&image_grad.view, frame)
    problem.added = as_image(&added.view, frame)
    problem.dw = as_filter(&filters_grad.view)
    problem.dbias = as_vector(&bias_grad.view)
    problem.algorithm = options.algorithm
    problem.accumulate = options.accumulate != 0
