"""Checks vol2col and col2vol, and answers their shape queries."""

from convgrad.capi cimport CONVGRAD_CHANNELS_LAST, CONVGRAD_VALUE_ERROR, convgrad_default_columns_options
from convgrad._core.call cimport (
    READ, SHAPE_ONLY, WRITE, OperandList, answer_shape, begin_operands, expect_no_overlap, take,
)
from convgrad._core.geometry cimport Frame, as_image, frame_of, input_shape, resolve_window, take_border
from convgrad._core.problem cimport Geometry, View
from convgrad._core.status cimport expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_type_of, has_shape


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


cdef convgrad_columns_options resolve(
    Verdict* verdict, bint folds, const Operand* source, const int64_t* lengths, const convgrad_columns_options* given,
    Frame* frame, Geometry* geometry,
) noexcept nogil:
    cdef const char* name = b"size" if folds else b"kernel"
    cdef convgrad_columns_options options = convgrad_default_columns_options(0)
    read_struct(verdict, "options", given, &options, sizeof(options))
    expect_choice(verdict, "layout", options.layout, CONVGRAD_CHANNELS_LAST)
    if not 1 <= options.axes <= 3:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has %d axes; expected 1, 2 or 3", name, options.axes)
    if lengths == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is NULL; expected %d lengths", name, options.axes)
    if not verdict.status:
        (resolve_from_columns if folds else resolve_from_volume)(verdict, source, lengths, &options, frame, geometry)
    return options


cdef convgrad_shape result_shape(bint folds, const Geometry* geometry, Frame frame) noexcept nogil:
    return input_shape(geometry, frame) if folds else columns_shape(geometry, frame)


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


cdef void query_shape(
    Verdict* verdict, bint folds, const convgrad_tensor* source, const int64_t* lengths,
    const convgrad_columns_options* given, convgrad_shape* shape,
) noexcept nogil:
    cdef OperandList call
    cdef Frame frame
    cdef Geometry geometry
    begin_operands(&call, verdict)
    cdef Operand* operand = take(&call, b"col" if folds else b"vol", source, SHAPE_ONLY)
    resolve(verdict, folds, operand, lengths, given, &frame, &geometry)
    if not verdict.status:
        answer_shape(verdict, result_shape(folds, &geometry, frame), operand, shape)


cdef void check_columns(
    Verdict* verdict, bint folds, const convgrad_tensor* source, const int64_t* lengths, const convgrad_tensor* target,
    const convgrad_columns_options* given, ColumnsProblem* problem,
) noexcept nogil:
    cdef OperandList call
    cdef Frame frame
    cdef convgrad_shape shape
    begin_operands(&call, verdict)
    cdef Operand* operand = take(&call, b"col" if folds else b"vol", source, READ)
    cdef Operand* result = take(&call, "out", target, WRITE)
    cdef convgrad_columns_options options = resolve(verdict, folds, operand, lengths, given, &frame, &problem.geometry)
    if verdict.status:
        return
    if options.accumulate and not folds:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as vol2col only overwrites")
    shape = result_shape(folds, &problem.geometry, frame)
    expect_shape(verdict, result, shape.ndim, shape.shape, "the result's")
    if folds:
        expect_float(verdict, operand)
    expect_type_of(verdict, result, operand)
    expect_no_overlap(&call)
    take_border(verdict, options.padding_mode, &problem.geometry)
    if not verdict.status:
        fill_problem(problem, &result.view if folds else &operand.view, &operand.view if folds else &result.view, frame)
        problem.accumulate = options.accumulate != 0
