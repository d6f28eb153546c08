"""Checks `normalize` and its gradient."""

from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_CHANNELS_LAST, CONVGRAD_UNIT_INFER, CONVGRAD_VALUE_ERROR, convgrad_default_norm
from convgrad._core.call cimport OPTIONAL, READ, WRITE, expect_no_overlap, take
from convgrad._core.geometry cimport as_image, frame_of
from convgrad._core.norm cimport (
    NormCheck, begin_norm_check, expect_batch, reads_argument, statistics_kind, take_images, take_mask,
    take_output_image, take_parameter, take_running, take_slopes, take_statistic,
)
from convgrad._core.problem cimport NORM_TRAIN, NormInput, Vector
from convgrad._core.status cimport expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_kind, expect_shape


cdef void take_input(NormCheck* check, const convgrad_norm* norm, NormProblem* problem) noexcept nogil:
    cdef Verdict* verdict = check.call.verdict
    cdef Operand* x = take(&check.call, "x", norm.x, READ)
    cdef int axis
    expect_choice(verdict, "layout", check.options.layout, CONVGRAD_CHANNELS_LAST)
    expect_float(verdict, x)
    check.x, check.frame = x, frame_of(x.view.rank - 2, True, check.options.layout)
    if not 0 <= check.frame.axes <= 3 or x.view.shape[check.frame.channel_axis] == 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "x has shape %s; expected a batch axis, at least one channel and 0 to 3 spatial axes",
               shape_text(x.view.rank, x.view.shape).chars)
    if verdict.status:
        return
    cdef int64_t channels = x.view.shape[check.frame.channel_axis]
    if norm.groups < 0 or (norm.groups and channels % norm.groups):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "norm.groups is %lld; expected a positive divisor of x's %lld channels",
               norm.groups, channels)
    elif norm.groups:
        problem.per_image, problem.group_size, problem.mode = True, channels // norm.groups, NORM_TRAIN
    check.shape.ndim = x.view.rank
    for axis in range(x.view.rank):
        check.shape.shape[axis] = x.view.shape[axis]
    problem.input[0].x = as_image(&x.view, check.frame)


cdef Vector take_saved(NormCheck* check, const char* name, const convgrad_tensor* tensor,
                       int64_t groups) noexcept nogil:
    cdef Verdict* verdict = check.call.verdict
    cdef int use = READ if check.backward else WRITE
    if not groups:
        return take_statistic(check, name, tensor, use)
    cdef int64_t[2] shape = [check.shape.shape[0], groups]
    cdef Operand* operand = take(&check.call, name, tensor, use)
    cdef int64_t size = operand.view.itemsize
    expect_shape(verdict, operand, 2, shape, "one value per image and group")
    expect_kind(verdict, operand, statistics_kind(check))
    if not verdict.status and shape[0] and (
            (groups > 1 and operand.view.step[1] != size) or (shape[0] > 1 and operand.view.step[0] != groups * size)):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has other strides; expected C order", name)
    return Vector(shape[0] > 0, operand.view.data, operand.view.kind, size)


cdef void take_vectors(NormCheck* check, const convgrad_norm* norm, NormProblem* problem) noexcept nogil:
    cdef NormInput* input = &problem.input[0]
    input.scale = take_parameter(check, "norm.scale", norm.scale, READ | OPTIONAL)
    if reads_argument(check, problem):
        input.bias = take_parameter(check, "norm.bias", norm.bias, READ | OPTIONAL)
    if check.options.mode != CONVGRAD_UNIT_INFER:
        input.mean = take_saved(check, "saved.mean", norm.mean, norm.groups)
        input.invstd = take_saved(check, "saved.invstd", norm.invstd, norm.groups)
    if check.backward:
        input.dscale = take_statistic(check, 'out for "scale"', norm.dscale, WRITE | OPTIONAL)
        input.dbias = take_statistic(check, 'out for "bias"', norm.dbias, WRITE | OPTIONAL)
    elif not norm.groups and (problem.mode != NORM_TRAIN or norm.running_mean or norm.running_var):
        input.running_mean = take_running(check, "norm.mean", norm.running_mean)
        input.running_var = take_running(check, "norm.var", norm.running_var)


cdef void check_normalize(
    Verdict* verdict, bint backward, const convgrad_norm* given, const convgrad_tensor* z,
    const convgrad_tensor* y_or_dy, const convgrad_tensor* dz, const convgrad_tensor* mask,
    const convgrad_unit_options* options, NormProblem* problem,
) noexcept nogil:
    cdef NormCheck check
    cdef convgrad_norm norm = convgrad_default_norm()
    begin_norm_check(&check, verdict, backward, options, problem)
    read_struct(verdict, "norm", given, &norm, sizeof(norm))
    if not verdict.status:
        take_input(&check, &norm, problem)
    if verdict.status:
        return
    take_vectors(&check, &norm, problem)
    take_slopes(&check, problem)
    take_images(&check, z, y_or_dy, dz, problem)
    if backward:
        problem.input[0].dx = take_output_image(&check, 'out for "x"', norm.dx, WRITE | OPTIONAL)
        problem.input[0].needs_dx = problem.input[0].dx.present
    if verdict.status:
        return

    cdef int64_t images = problem.y.shape[0] if problem.per_image else 1
    if not problem.per_image:
        expect_batch(&check, problem)
    take_mask(&check, mask, images * ((check.x.elements // max(images, 1) + 7) // 8), problem)
    expect_no_overlap(&check.call)
