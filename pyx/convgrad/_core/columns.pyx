"""Checks vol2col and col2vol, and answers their shape queries."""

from convgrad.capi cimport CONVGRAD_CHANNELS_LAST, CONVGRAD_VALUE_ERROR, convgrad_default_columns_options
from convgrad._core.call cimport (
    NO_DEVICE, READ, SHAPE_ONLY, WRITE, Call, answer_shape, expect_no_overlap, open_call, take,
)
from convgrad._core.geometry cimport Frame, as_image, frame_of, input_shape, resolve_window
from convgrad._core.problem cimport Geometry, View
from convgrad._core.status cimport close_verdict, expect_choice, open_verdict, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_type_of, has_shape
from convgrad._core.versions cimport COLUMNS_OPTIONS_SIZES


cdef convgrad_columns_options read_options(
    Verdict* verdict, const convgrad_columns_options* given, const char* name, const int64_t* lengths
) noexcept nogil:
    cdef convgrad_columns_options options = convgrad_default_columns_options(0)
    read_struct(verdict, "options", given, COLUMNS_OPTIONS_SIZES, &options)
    expect_choice(verdict, "layout", options.layout, CONVGRAD_CHANNELS_LAST)
    if not 1 <= options.axes <= 3:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has %d axes; expected 1, 2 or 3", name, options.axes)
    if lengths == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is NULL; expected %d lengths", name, options.axes)
    return options


cdef void set_counts(Geometry* geometry, const View* view, bint batched, int channel_axis) noexcept nogil:
    geometry.batch = view.shape[0] if batched else 1
    geometry.groups = 1
    geometry.in_channels = geometry.out_channels = view.shape[channel_axis]


cdef convgrad_shape columns_shape(const Geometry* geometry, Frame frame) noexcept nogil:
    cdef convgrad_shape result
    cdef int first_tap = 2 if frame.batched else 1
    cdef int axis
    result.ndim = first_tap + 2 * frame.axes
    result.shape[0] = geometry.batch
    result.shape[first_tap - 1] = geometry.in_channels
    for axis in range(frame.axes):
        result.shape[first_tap + axis] = geometry.axis[3 - frame.axes + axis].kernel
        result.shape[first_tap + frame.axes + axis] = geometry.axis[3 - frame.axes + axis].output
    return result


cdef void resolve_from_volume(
    Verdict* verdict, const Operand* vol, const int64_t* kernel, const convgrad_columns_options* options,
    Frame* frame, Geometry* geometry,
) noexcept nogil:
    if verdict.status:
        return
    if vol.view.rank - options.axes not in (1, 2):
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "vol has shape %s; expected a channel axis and %d spatial for kernel %s, with or without a batch axis: "
               "a bare image or volume goes in as vol[None], or with channels last as vol[..., None]",
               shape_text(vol.view.rank, vol.view.shape).chars, options.axes, shape_text(options.axes, kernel).chars)
        return
    frame[0] = frame_of(options.axes, vol.view.rank == options.axes + 2, options.layout)
    set_counts(geometry, &vol.view, frame.batched, frame.channel_axis)
    resolve_window(verdict, "", &options.window, frame.axes, "vol", &vol.view.shape[frame.first_spatial_axis],
                   "kernel", kernel, geometry)


cdef void resolve_from_columns(
    Verdict* verdict, const Operand* col, const int64_t* size, const convgrad_columns_options* options,
    Frame* frame, Geometry* geometry,
) noexcept nogil:
    cdef convgrad_shape wanted
    cdef int first_tap
    if verdict.status:
        return
    first_tap = col.view.rank - 2 * options.axes
    if first_tap not in (1, 2):
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "col has shape %s; expected [C, *kernel, *output] with %d axes for size %s, or a batch of those",
               shape_text(col.view.rank, col.view.shape).chars, <int>(2 * options.axes + 1),
               shape_text(options.axes, size).chars)
        return
    frame[0] = frame_of(options.axes, first_tap == 2, options.layout)
    set_counts(geometry, &col.view, frame.batched, first_tap - 1)
    resolve_window(verdict, "", &options.window, frame.axes, "size", size, "col", &col.view.shape[first_tap], geometry)
    wanted = columns_shape(geometry, frame[0])
    if not has_shape(&col.view, wanted.ndim, wanted.shape):
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "col has shape %s; expected %s, which this stride, padding and dilation give for size %s",
               shape_text(col.view.rank, col.view.shape).chars, shape_text(wanted.ndim, wanted.shape).chars,
               shape_text(frame.axes, size).chars)


cdef void fill_problem(ColumnsProblem* problem, const View* vol, const View* col, Frame frame) noexcept nogil:
    cdef int first_tap = 2 if frame.batched else 1
    cdef int axis
    problem.vol = as_image(vol, frame)
    problem.col = col.data
    problem.itemsize = col.itemsize
    for axis in range(8):
        problem.col_step[axis] = 0
    if frame.batched:
        problem.col_step[0] = col.step[0]
    problem.col_step[1] = col.step[first_tap - 1]
    for axis in range(frame.axes):
        problem.col_step[5 - frame.axes + axis] = col.step[first_tap + axis]
        problem.col_step[8 - frame.axes + axis] = col.step[first_tap + frame.axes + axis]


cdef convgrad_status vol2col_shape(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    cdef Call call
    cdef Frame frame
    cdef Geometry geometry
    open_call(&call, open_verdict(&verdict, context, NO_DEVICE))
    cdef Operand* volume = take(&call, "vol", vol, SHAPE_ONLY)
    cdef convgrad_columns_options options = read_options(&verdict, given, "kernel", kernel)
    resolve_from_volume(&verdict, volume, kernel, &options, &frame, &geometry)
    if not verdict.status:
        answer_shape(&verdict, columns_shape(&geometry, frame), volume, shape)
    return close_verdict(&verdict, verdict.status)


cdef convgrad_status col2vol_shape(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    cdef Call call
    cdef Frame frame
    cdef Geometry geometry
    open_call(&call, open_verdict(&verdict, context, NO_DEVICE))
    cdef Operand* columns = take(&call, "col", col, SHAPE_ONLY)
    cdef convgrad_columns_options options = read_options(&verdict, given, "size", size)
    resolve_from_columns(&verdict, columns, size, &options, &frame, &geometry)
    if not verdict.status:
        answer_shape(&verdict, input_shape(&geometry, frame), columns, shape)
    return close_verdict(&verdict, verdict.status)


cdef void check_vol2col(
    Verdict* verdict, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil:
    cdef Call call
    cdef Frame frame
    cdef convgrad_shape shape
    open_call(&call, verdict)
    cdef Operand* volume = take(&call, "vol", vol, READ)
    cdef Operand* columns = take(&call, "out", col, WRITE)
    cdef convgrad_columns_options options = read_options(verdict, given, "kernel", kernel)
    resolve_from_volume(verdict, volume, kernel, &options, &frame, &problem.geometry)
    if verdict.status:
        return
    if options.accumulate:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as vol2col only overwrites")
    shape = columns_shape(&problem.geometry, frame)
    expect_shape(verdict, columns, shape.ndim, shape.shape, "the result's")
    expect_type_of(verdict, columns, volume)
    expect_no_overlap(&call)
    if not verdict.status:
        fill_problem(problem, &volume.view, &columns.view, frame)
        problem.accumulate = False


cdef void check_col2vol(
    Verdict* verdict, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil:
    cdef Call call
    cdef Frame frame
    cdef convgrad_shape shape
    open_call(&call, verdict)
    cdef Operand* columns = take(&call, "col", col, READ)
    cdef Operand* volume = take(&call, "out", vol, WRITE)
    cdef convgrad_columns_options options = read_options(verdict, given, "size", size)
    resolve_from_columns(verdict, columns, size, &options, &frame, &problem.geometry)
    if verdict.status:
        return
    shape = input_shape(&problem.geometry, frame)
    expect_shape(verdict, volume, shape.ndim, shape.shape, "the result's")
    expect_float(verdict, columns)
    expect_type_of(verdict, volume, columns)
    expect_no_overlap(&call)
    if not verdict.status:
        fill_problem(problem, &volume.view, &columns.view, frame)
        problem.accumulate = options.accumulate != 0
