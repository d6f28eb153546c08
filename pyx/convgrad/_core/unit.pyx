"""Checks the fused unit and its gradient."""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, CONVGRAD_UNIT_INFER, CONVGRAD_VALUE_ERROR, convgrad_default_branch, convgrad_shape,
)
from convgrad._core.call cimport OPTIONAL, PARAMETER, READ, WRITE, allow_in_place, expect_no_overlap, take
from convgrad._core.geometry cimport Frame, as_filter, as_image, output_shape, resolve_conv
from convgrad._core.norm cimport (
    NormCheck, begin_norm_check, expect_batch, reads_argument, take_images, take_mask, take_output_image,
    take_parameter, take_running, take_slopes, take_statistic,
)
from convgrad._core.problem cimport NORM_INFER, Geometry, Image, NormInput, NormProblem, UnitConv
from convgrad._core.status cimport read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_sum_type_of, expect_type_of


# What messages call the arguments of a branch.
cdef struct Names:
    const char* owner
    const char* x
    const char* w
    const char* scale
    const char* bias
    const char* running_mean
    const char* running_var
    const char* conv
    const char* mean
    const char* invstd
    const char* dx
    const char* added_to_dx
    const char* dw
    const char* dscale
    const char* dbias

cdef Names NAMES[2]
NAMES[0] = Names(
    "", "x", "w", "bn.scale", "bn.bias", "bn.mean", "bn.var", "saved.conv", "saved.mean", "saved.invstd",
    'out for "x"', "added_to_dx", 'out for "w"', 'out for "scale"', 'out for "bias"',
)
NAMES[1] = Names(
    "shortcut.", "z", "shortcut.w", "shortcut.bn.scale", "shortcut.bn.bias", "shortcut.bn.mean", "shortcut.bn.var",
    "saved.conv_z", "saved.mean_z", "saved.invstd_z",
    'out for "z"', "shortcut.added_to_dx", 'out for "w_z"', 'out for "scale_z"', 'out for "bias_z"',
)


cdef void expect_same_output(NormCheck* check, const Geometry* geometry, Frame frame) noexcept nogil:
    cdef convgrad_shape shape = output_shape(geometry, frame)
    cdef int axis
    for axis in range(shape.ndim):
        if shape.ndim != check.shape.ndim or shape.shape[axis] != check.shape.shape[axis]:
            refuse(check.call.verdict, CONVGRAD_VALUE_ERROR,
                   "shortcut turns z into shape %s; expected %s, that of the unit's output",
                   shape_text(shape.ndim, shape.shape).chars, shape_text(check.shape.ndim, check.shape.shape).chars)


cdef void take_gradients(
    NormCheck* check, const Names* names, const convgrad_branch* given, const Operand* x, const Operand* w,
    UnitConv* conv, NormInput* input,
) noexcept nogil:
    cdef Verdict* verdict = check.call.verdict
    cdef Operand* dx = take(&check.call, names.dx, given.dx, WRITE | OPTIONAL)
    cdef Operand* added = take(&check.call, names.added_to_dx, given.added_to_dx, READ | OPTIONAL)
    cdef Operand* dw = take(&check.call, names.dw, given.dw, WRITE | OPTIONAL)
    expect_shape(verdict, dx, x.view.rank, x.view.shape, "that of its input")
    expect_shape(verdict, added, x.view.rank, x.view.shape, "that of its input")
    expect_shape(verdict, dw, w.view.rank, w.view.shape, "that of its filter")
    expect_type_of(verdict, dx, x)
    expect_type_of(verdict, added, x)
    expect_sum_type_of(verdict, dw, x)
    if verdict.status:
        return
    conv.dx = as_image(&dx.view, check.frame)
    conv.added_to_dx = as_image(&added.view, check.frame)
    conv.dw = as_filter(&dw.view)
    input.needs_dx = conv.dx.present or conv.dw.present
    input.dscale = take_statistic(check, names.dscale, given.dscale, WRITE | OPTIONAL)
    input.dbias = take_statistic(check, names.dbias, given.dbias, WRITE | OPTIONAL)


cdef void take_branch(NormCheck* check, int index, const convgrad_branch* given, UnitProblem* problem) noexcept nogil:
    cdef Verdict* verdict = check.call.verdict
    cdef UnitConv* conv = &problem.conv[index]
    cdef NormInput* input = &problem.norm.input[index]
    cdef const Names* names = &NAMES[index]
    cdef int saved_use = READ if check.backward else WRITE
    cdef Operand* x = take(&check.call, names.x, given.x, READ)
    cdef Operand* w = take(&check.call, names.w, given.w, PARAMETER)
    cdef Frame frame
    resolve_conv(verdict, names.owner, x, w, &given.window, given.groups, check.options.layout, &frame, &conv.geometry)
    if verdict.status:
        return
    if index == 0:
        check.x, check.frame, check.shape = x, frame, output_shape(&conv.geometry, frame)
    expect_same_output(check, &conv.geometry, frame)
    expect_float(verdict, x)
    expect_type_of(verdict, x, check.x)
    expect_type_of(verdict, w, check.x)
    conv.x = as_image(&x.view, frame)
    conv.w = as_filter(&w.view)
    input.scale = take_parameter(check, names.scale, given.scale, READ)
    if check.options.mode != CONVGRAD_UNIT_INFER:
        input.x = take_output_image(check, names.conv, given.conv, saved_use)
        input.mean = take_statistic(check, names.mean, given.mean, saved_use)
        input.invstd = take_statistic(check, names.invstd, given.invstd, saved_use)
    if reads_argument(check, &problem.norm):
        input.bias = take_parameter(check, names.bias, given.bias, READ)
    if check.backward:
        take_gradients(check, names, given, x, w, conv, input)
    else:
        input.running_mean = take_running(check, names.running_mean, given.running_mean)
        input.running_var = take_running(check, names.running_var, given.running_var)


cdef bint is_dense(const Image* image, int64_t itemsize, bint channels_last) noexcept nogil:
    cdef int[5] first_order = [4, 3, 2, 1, 0]
    cdef int[5] last_order = [1, 4, 3, 2, 0]
    cdef int64_t step = itemsize
    cdef int place, axis
    for place in range(5):
        axis = last_order[place] if channels_last else first_order[place]
        if image.shape[axis] > 1 and image.step[axis] != step:
            return False
        step *= image.shape[axis]
    return True


cdef void expect_dense_state(NormCheck* check, const NormProblem* norm) noexcept nogil:
    cdef const Image* main = &norm.input[0].x
    cdef const Image* last = &norm.input[norm.inputs - 1].x
    cdef int64_t itemsize = check.x.view.itemsize
    cdef int channels_last
    for channels_last in range(2):
        if is_dense(main, itemsize, channels_last) and is_dense(last, itemsize, channels_last):
            return
    refuse(check.call.verdict, CONVGRAD_VALUE_ERROR,
           "saved.conv has other strides; expected it dense, channels first or last, and saved.conv_z alike")


cdef void check_unit(
    Verdict* verdict, bint backward, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* z_or_dz, const convgrad_tensor* y_or_dy, const convgrad_tensor* mask,
    const convgrad_unit_options* given, UnitProblem* problem,
) noexcept nogil:
    cdef NormCheck check
    cdef convgrad_branch first = convgrad_default_branch(), second = first
    cdef NormProblem* norm = &problem.norm
    memset(problem.conv, 0, sizeof(problem.conv))
    begin_norm_check(&check, verdict, backward, given, norm)
    problem.algorithm = <int32_t>check.options.algorithm
    read_struct(verdict, "main", main, &first, sizeof(first))
    if shortcut != NULL:
        read_struct(verdict, "shortcut", shortcut, &second, sizeof(second))
        if z_or_dz != NULL:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "z or dz is given with a shortcut; expected it as the shortcut's own")
    if not verdict.status:
        take_branch(&check, 0, &first, problem)
    if not verdict.status and shortcut != NULL:
        take_branch(&check, 1, &second, problem)
    if verdict.status:
        return

    take_slopes(&check, norm)
    if backward:
        take_images(&check, first.added if shortcut == NULL else NULL, y_or_dy, z_or_dz, norm)
    else:
        take_images(&check, z_or_dz, y_or_dy, NULL, norm)
    if verdict.status:
        return
    if norm.mode == NORM_INFER and verdict.device == CONVGRAD_DEVICE_CPU:  # the last two that were taken are z and y
        allow_in_place(&check.call.operand[check.call.count - 1], &check.call.operand[check.call.count - 2])

    cdef const int64_t* shape = norm.y.shape
    cdef int64_t outputs = shape[0] * shape[1] * shape[2] * shape[3] * shape[4]
    norm.inputs = 1 if shortcut == NULL else 2
    expect_batch(&check, norm)
    if norm.mode != NORM_INFER and outputs > 0:
        expect_dense_state(&check, norm)
    take_mask(&check, mask, (outputs + 7) // 8, norm)
    expect_no_overlap(&check.call)
