"""Checks the fused unit and its gradient."""

from libc.stdint cimport int64_t

from convgrad.capi cimport CONVGRAD_UNIT_INFER, CONVGRAD_VALUE_ERROR, convgrad_default_branch, convgrad_shape
from convgrad._core.call cimport OPTIONAL, READ, WRITE, expect_no_overlap, take
from convgrad._core.geometry cimport Frame, as_filter, as_image, output_shape, resolve_conv
from convgrad._core.norm cimport (
    Unit, begin_unit, expect_batch, reads_argument, take_images, take_mask, take_output_image, take_parameter,
    take_running, take_statistic,
)
from convgrad._core.problem cimport UNIT_INFER, Branch, Geometry, Image
from convgrad._core.status cimport read_struct, refuse, shape_text
from convgrad._core.tensor cimport Operand, expect_float, expect_shape, expect_sum_type_of, expect_type_of
from convgrad._core.versions cimport BRANCH_SIZES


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
    const char* dw
    const char* dscale
    const char* dbias

cdef Names NAMES[2]
NAMES[0] = Names(
    "", "x", "w", "bn.scale", "bn.bias", "bn.mean", "bn.var", "saved.conv", "saved.mean", "saved.invstd",
    'out for "x"', 'out for "w"', 'out for "scale"', 'out for "bias"',
)
NAMES[1] = Names(
    "shortcut.", "z", "shortcut.w", "shortcut.bn.scale", "shortcut.bn.bias", "shortcut.bn.mean", "shortcut.bn.var",
    "saved.conv_z", "saved.mean_z", "saved.invstd_z",
    'out for "z"', 'out for "w_z"', 'out for "scale_z"', 'out for "bias_z"',
)


cdef void expect_same_output(Unit* unit, const Geometry* geometry, Frame frame) noexcept nogil:
    cdef convgrad_shape shape = output_shape(geometry, frame)
    cdef int axis
    for axis in range(shape.ndim):
        if shape.ndim != unit.shape.ndim or shape.shape[axis] != unit.shape.shape[axis]:
            refuse(unit.call.verdict, CONVGRAD_VALUE_ERROR,
                   "shortcut turns z into shape %s; expected %s, that of the unit's output",
                   shape_text(shape.ndim, shape.shape).chars, shape_text(unit.shape.ndim, unit.shape.shape).chars)


cdef void take_gradients(
    Unit* unit, const Names* names, const convgrad_branch* given, const Operand* x, const Operand* w, Branch* branch
) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* dx = take(&unit.call, names.dx, given.dx, WRITE | OPTIONAL)
    cdef Operand* dw = take(&unit.call, names.dw, given.dw, WRITE | OPTIONAL)
    expect_shape(verdict, dx, x.view.rank, x.view.shape, "that of its input")
    expect_shape(verdict, dw, w.view.rank, w.view.shape, "that of its filter")
    expect_type_of(verdict, dx, x)
    expect_sum_type_of(verdict, dw, x)
    if verdict.status:
        return
    branch.dx = as_image(&dx.view, unit.frame)
    branch.dw = as_filter(&dw.view)
    branch.dscale = take_statistic(unit, names.dscale, given.dscale, WRITE | OPTIONAL)
    branch.dbias = take_statistic(unit, names.dbias, given.dbias, WRITE | OPTIONAL)


cdef void take_branch(Unit* unit, int index, const convgrad_branch* given, UnitProblem* problem) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef Branch* branch = &problem.branch[index]
    cdef const Names* names = &NAMES[index]
    cdef int saved_use = READ if unit.backward else WRITE
    cdef Operand* x = take(&unit.call, names.x, given.x, READ)
    cdef Operand* w = take(&unit.call, names.w, given.w, READ)
    cdef Frame frame
    resolve_conv(verdict, names.owner, x, w, &given.window, given.groups, unit.options.layout, &frame, &branch.geometry)
    if verdict.status:
        return
    if index == 0:
        unit.x, unit.frame, unit.shape = x, frame, output_shape(&branch.geometry, frame)
    expect_same_output(unit, &branch.geometry, frame)
    expect_float(verdict, x)
    expect_type_of(verdict, x, unit.x)
    expect_type_of(verdict, w, unit.x)
    branch.x = as_image(&x.view, frame)
    branch.w = as_filter(&w.view)
    branch.scale = take_parameter(unit, names.scale, given.scale, READ)
    if unit.options.mode != CONVGRAD_UNIT_INFER:
        branch.conv = take_output_image(unit, names.conv, given.conv, saved_use)
        branch.mean = take_statistic(unit, names.mean, given.mean, saved_use)
        branch.invstd = take_statistic(unit, names.invstd, given.invstd, saved_use)
    if reads_argument(unit, problem):
        branch.bias = take_parameter(unit, names.bias, given.bias, READ)
    if unit.backward:
        take_gradients(unit, names, given, x, w, branch)
    else:
        branch.running_mean = take_running(unit, names.running_mean, given.running_mean)
        branch.running_var = take_running(unit, names.running_var, given.running_var)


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


cdef void expect_dense_state(Unit* unit, const UnitProblem* problem) noexcept nogil:
    cdef const Image* main = &problem.branch[0].conv
    cdef const Image* last = &problem.branch[problem.branches - 1].conv
    cdef int64_t itemsize = unit.x.view.itemsize
    cdef int channels_last
    for channels_last in range(2):
        if is_dense(main, itemsize, channels_last) and is_dense(last, itemsize, channels_last):
            return
    refuse(unit.call.verdict, CONVGRAD_VALUE_ERROR,
           "saved.conv has other strides; expected it dense, channels first or last, and saved.conv_z alike")


cdef void check_unit(
    Verdict* verdict, bint backward, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* z_or_dz, const convgrad_tensor* y_or_dy, const convgrad_tensor* mask,
    const convgrad_unit_options* given, UnitProblem* problem,
) noexcept nogil:
    cdef Unit unit
    cdef convgrad_branch first = convgrad_default_branch(), second = first
    begin_unit(&unit, verdict, backward, given, problem)
    read_struct(verdict, "main", main, BRANCH_SIZES, &first)
    if shortcut != NULL:
        read_struct(verdict, "shortcut", shortcut, BRANCH_SIZES, &second)
        if z_or_dz != NULL:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "z or dz is given with a shortcut; expected it as the shortcut's own")
    if not verdict.status:
        take_branch(&unit, 0, &first, problem)
    if not verdict.status and shortcut != NULL:
        take_branch(&unit, 1, &second, problem)
    if verdict.status:
        return

    if backward:
        take_images(&unit, first.added if shortcut == NULL else NULL, y_or_dy, z_or_dz, problem)
    else:
        take_images(&unit, z_or_dz, y_or_dy, NULL, problem)
    if verdict.status:
        return

    cdef const int64_t* shape = problem.y.shape
    cdef int64_t outputs = shape[0] * shape[1] * shape[2] * shape[3] * shape[4]
    problem.branches = 1 if shortcut == NULL else 2
    expect_batch(&unit, problem)
    if problem.mode != UNIT_INFER and outputs > 0:
        expect_dense_state(&unit, problem)
    take_mask(&unit, mask, (outputs + 7) // 8, problem)
    expect_no_overlap(&unit.call)
