"""Checks `normalize` and its gradient."""

from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_CHANNELS_LAST, CONVGRAD_UNIT_INFER, CONVGRAD_VALUE_ERROR, convgrad_default_norm
from convgrad._core.call cimport OPTIONAL, READ, WRITE, expect_no_overlap, take
from convgrad._core.geometry cimport as_image, frame_of
from convgrad._core.norm cimport (
    Unit, begin_unit, expect_batch, reads_argument, statistics_kind, take_images, take_mask, take_output_image,
    take_parameter, take_running, take_statistic,
)
from convgrad._core.problem cimport UNIT_TRAIN, Branch, Vector
from convgrad._core.status cimport expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_kind, expect_shape
from convgrad._core.versions cimport NORM_SIZES


cdef void take_input(Unit* unit, const convgrad_norm* norm, UnitProblem* problem) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* x = take(&unit.call, "x", norm.x, READ)
    cdef int axis
    expect_choice(verdict, "layout", unit.options.layout, CONVGRAD_CHANNELS_LAST)
    expect_float(verdict, x)
    unit.x, unit.frame = x, frame_of(x.view.rank - 2, True, unit.options.layout)
    if not 0 <= unit.frame.axes <= 3 or x.view.shape[unit.frame.channel_axis] == 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "x has shape %s; expected a batch axis, at least one channel and 0 to 3 spatial axes",
               shape_text(x.view.rank, x.view.shape).chars)
    if verdict.status:
        return
    cdef int64_t channels = x.view.shape[unit.frame.channel_axis]
    if norm.groups < 0 or (norm.groups and channels % norm.groups):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "norm.groups is %lld; expected a positive divisor of x's %lld channels",
               norm.groups, channels)
    elif norm.groups:
        problem.per_image, problem.group_size, problem.mode = True, channels // norm.groups, UNIT_TRAIN
    unit.shape.ndim = x.view.rank
    for axis in range(x.view.rank):
        unit.shape.shape[axis] = x.view.shape[axis]
    problem.branch[0].conv = as_image(&x.view, unit.frame)


cdef Vector take_saved(Unit* unit, const char* name, const convgrad_tensor* tensor, int64_t groups) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef int use = READ if unit.backward else WRITE
    if not groups:
        return take_statistic(unit, name, tensor, use)
    cdef int64_t[2] shape = [unit.shape.shape[0], groups]
    cdef Operand* operand = take(&unit.call, name, tensor, use)
    cdef int64_t size = operand.view.itemsize
    expect_shape(verdict, operand, 2, shape, "one value per image and group")
    expect_kind(verdict, operand, statistics_kind(unit))
    if not verdict.status and shape[0] and (
            (groups > 1 and operand.view.step[1] != size) or (shape[0] > 1 and operand.view.step[0] != groups * size)):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s has other strides; expected C order", name)
    return Vector(shape[0] > 0, operand.view.data, operand.view.kind, size)


cdef void take_vectors(Unit* unit, const convgrad_norm* norm, UnitProblem* problem) noexcept nogil:
    cdef Branch* branch = &problem.branch[0]
    branch.scale = take_parameter(unit, "norm.scale", norm.scale, READ | OPTIONAL)
    if reads_argument(unit, problem):
        branch.bias = take_parameter(unit, "norm.bias", norm.bias, READ | OPTIONAL)
    if unit.options.mode != CONVGRAD_UNIT_INFER:
        branch.mean = take_saved(unit, "saved.mean", norm.mean, norm.groups)
        branch.invstd = take_saved(unit, "saved.invstd", norm.invstd, norm.groups)
    if unit.backward:
        branch.dscale = take_statistic(unit, 'out for "scale"', norm.dscale, WRITE | OPTIONAL)
        branch.dbias = take_statistic(unit, 'out for "bias"', norm.dbias, WRITE | OPTIONAL)
    elif not norm.groups and (problem.mode != UNIT_TRAIN or norm.running_mean or norm.running_var):
        branch.running_mean = take_running(unit, "norm.mean", norm.running_mean)
        branch.running_var = take_running(unit, "norm.var", norm.running_var)


cdef void check_normalize(
    Verdict* verdict, bint backward, const convgrad_norm* given, const convgrad_tensor* z,
    const convgrad_tensor* y_or_dy, const convgrad_tensor* dz, const convgrad_tensor* mask,
    const convgrad_unit_options* options, UnitProblem* problem,
) noexcept nogil:
    cdef Unit unit
    cdef convgrad_norm norm = convgrad_default_norm()
    begin_unit(&unit, verdict, backward, options, problem)
    read_struct(verdict, "norm", given, NORM_SIZES, &norm)
    if not verdict.status:
        take_input(&unit, &norm, problem)
    if verdict.status:
        return
    take_vectors(&unit, &norm, problem)
    take_images(&unit, z, y_or_dy, dz, problem)
    if backward:
        problem.branch[0].dx = take_output_image(&unit, 'out for "x"', norm.dx, WRITE | OPTIONAL)
    if verdict.status:
        return

    cdef int64_t images = problem.y.shape[0] if problem.per_image else 1
    if not problem.per_image:
        expect_batch(&unit, problem)
    take_mask(&unit, mask, images * ((unit.x.elements // max(images, 1) + 7) // 8), problem)
    expect_no_overlap(&unit.call)
