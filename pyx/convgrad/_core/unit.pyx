"""Checks the fused unit and its gradient."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from convgrad.capi cimport (
    CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_TYPE_ERROR, CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_INFER,
    CONVGRAD_UNIT_TRAIN, CONVGRAD_VALUE_ERROR, convgrad_default_branch, convgrad_default_unit_options, convgrad_shape,
)
from convgrad._core.call cimport OPTIONAL, READ, WRITE, Call, expect_no_overlap, open_call, take
from convgrad._core.geometry cimport Frame, as_filter, as_image, as_vector, output_shape, resolve_conv
from convgrad._core.problem cimport (
    FLOAT32, FLOAT64, UNIT_FROZEN, UNIT_INFER, UNIT_TRAIN, Branch, Geometry, Image, Vector,
)
from convgrad._core.status cimport dtype_text, expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport (
    Operand, expect_float, expect_kind, expect_shape, expect_sum_type_of, expect_type_of,
)
from convgrad._core.versions cimport BRANCH_SIZES, UNIT_OPTIONS_SIZES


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

# A check under way. The main branch sets everything from `x` on.
cdef struct Unit:
    Call call
    convgrad_unit_options options
    bint backward
    const Operand* x  # has the data's type
    Frame frame
    convgrad_shape shape  # of the output


cdef convgrad_unit_options read_options(
    Verdict* verdict, const convgrad_unit_options* given, bint backward
) noexcept nogil:
    cdef convgrad_unit_options options = convgrad_default_unit_options()
    read_struct(verdict, "options", given, UNIT_OPTIONS_SIZES, &options)
    expect_choice(verdict, "mode", options.mode, CONVGRAD_UNIT_FROZEN if backward else CONVGRAD_UNIT_INFER)
    expect_choice(verdict, "algorithm", options.algorithm, CONVGRAD_ALGORITHM_DIRECT)
    if not 0 <= options.momentum <= 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "momentum is %g; expected 0 to 1", options.momentum)
    if not 0 <= options.eps < INFINITY:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "eps is %g; expected a finite number, 0 or more", options.eps)
    if options.accumulate and not backward:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as the unit only overwrites")
    return options


cdef Image take_output_image(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    """Takes an image of the output's shape and type."""
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* operand = take(&unit.call, name, tensor, use)
    expect_shape(verdict, operand, unit.shape.ndim, unit.shape.shape, "that of the unit's output")
    expect_type_of(verdict, operand, unit.x)
    operand.view.present = operand.view.present and not verdict.status  # a wrong rank cannot be lifted
    return as_image(&operand.view, unit.frame)


cdef Operand* take_per_channel(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* operand = take(&unit.call, name, tensor, use)
    expect_shape(verdict, operand, 1, &unit.shape.shape[unit.frame.channel_axis], "one value per output channel")
    operand.view.present = operand.view.present and not verdict.status
    return operand


cdef Vector take_parameter(Unit* unit, const char* name, const convgrad_tensor* tensor) noexcept nogil:
    cdef Operand* operand = take_per_channel(unit, name, tensor, READ)
    expect_float(unit.call.verdict, operand)
    return as_vector(&operand.view)


cdef Vector take_statistic(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Operand* operand = take_per_channel(unit, name, tensor, use)
    expect_kind(unit.call.verdict, operand, FLOAT64 if unit.x.view.kind == FLOAT64 else FLOAT32)
    return as_vector(&operand.view)


cdef Vector take_running(Unit* unit, const char* name, const convgrad_tensor* tensor) noexcept nogil:
    cdef bint training = unit.options.mode == CONVGRAD_UNIT_TRAIN
    cdef Operand* operand = take_per_channel(unit, name, tensor, WRITE if training else READ)
    if not training:
        expect_float(unit.call.verdict, operand)
    elif operand.view.present and operand.view.kind != FLOAT32 and operand.view.kind != FLOAT64:
        refuse(unit.call.verdict, CONVGRAD_TYPE_ERROR,
               "%s has type %s; expected float32 or float64, as training updates it in place",
               name, dtype_text(operand.dtype).chars)
    return as_vector(&operand.view)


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


cdef void take_branch(Unit* unit, int index, const convgrad_branch* given, Branch* branch) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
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
    branch.scale = take_parameter(unit, names.scale, given.scale)
    if unit.options.mode != CONVGRAD_UNIT_INFER:
        branch.conv = take_output_image(unit, names.conv, given.conv, saved_use)
        branch.mean = take_statistic(unit, names.mean, given.mean, saved_use)
        branch.invstd = take_statistic(unit, names.invstd, given.invstd, saved_use)
    if unit.backward:
        take_gradients(unit, names, given, x, w, branch)
    else:
        branch.bias = take_parameter(unit, names.bias, given.bias)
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


cdef uint8_t* take_mask(Unit* unit, const convgrad_tensor* mask, int64_t outputs) noexcept nogil:
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* operand = take(&unit.call, "saved.mask", mask, READ if unit.backward else WRITE)
    cdef int64_t size = (outputs + 7) // 8
    expect_shape(verdict, operand, 1, &size, "one bit per output")
    if verdict.status:
        return NULL
    if operand.dtype.code != CONVGRAD_UINT or operand.view.itemsize != 1:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "saved.mask has type %s; expected uint8", dtype_text(operand.dtype).chars)
    if size > 1 and operand.view.step[0] != 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "saved.mask has a stride of %lld; expected 1", operand.view.step[0])
    return <uint8_t*>operand.view.data


cdef void take_options(const convgrad_unit_options* options, UnitProblem* problem) noexcept nogil:
    problem.mode = (
        UNIT_TRAIN if options.mode == CONVGRAD_UNIT_TRAIN
        else UNIT_FROZEN if options.mode == CONVGRAD_UNIT_FROZEN
        else UNIT_INFER
    )
    problem.relu = options.relu != 0
    problem.direct_only = options.algorithm == CONVGRAD_ALGORITHM_DIRECT
    problem.accumulate = options.accumulate != 0
    problem.momentum = options.momentum
    problem.eps = options.eps


cdef void take_state(Unit* unit, const convgrad_tensor* mask, UnitProblem* problem) noexcept nogil:
    cdef const int64_t* shape = problem.y.shape
    cdef int64_t per_channel = shape[0] * shape[2] * shape[3] * shape[4]
    if problem.mode == UNIT_TRAIN and per_channel == 1:
        refuse(unit.call.verdict, CONVGRAD_VALUE_ERROR,
               'x gives an output of shape %s, with one value per channel; expected more than one in mode "train"',
               shape_text(unit.shape.ndim, unit.shape.shape).chars)
    if problem.mode != UNIT_INFER:
        if per_channel > 0:
            expect_dense_state(unit, problem)
        if problem.relu:
            problem.mask = take_mask(unit, mask, per_channel * shape[1])


cdef void check_unit(
    Verdict* verdict, bint backward, const convgrad_branch* main, const convgrad_branch* shortcut,
    const convgrad_tensor* z_or_dz, const convgrad_tensor* y_or_dy, const convgrad_tensor* mask,
    const convgrad_unit_options* given, UnitProblem* problem,
) noexcept nogil:
    cdef Unit unit
    cdef convgrad_branch first = convgrad_default_branch(), second = first
    open_call(&unit.call, verdict)
    unit.options, unit.backward = read_options(verdict, given, backward), backward
    memset(problem, 0, sizeof(UnitProblem))
    read_struct(verdict, "main", main, BRANCH_SIZES, &first)
    if shortcut != NULL:
        read_struct(verdict, "shortcut", shortcut, BRANCH_SIZES, &second)
        if z_or_dz != NULL:
            refuse(verdict, CONVGRAD_VALUE_ERROR, "z or dz is given with a shortcut; expected it as the shortcut's own")
    if not verdict.status:
        take_branch(&unit, 0, &first, &problem.branch[0])
    if not verdict.status and shortcut != NULL:
        take_branch(&unit, 1, &second, &problem.branch[1])
    if verdict.status:
        return

    if backward:
        problem.y = take_output_image(&unit, "dy", y_or_dy, READ)
        problem.dz = take_output_image(&unit, 'out for "z"', z_or_dz, WRITE | OPTIONAL)
    else:
        problem.z = take_output_image(&unit, "z", z_or_dz, READ | OPTIONAL)
        problem.y = take_output_image(&unit, "out", y_or_dy, WRITE)
    if verdict.status:
        return

    problem.branches = 1 if shortcut == NULL else 2
    take_options(&unit.options, problem)
    take_state(&unit, mask, problem)
    expect_no_overlap(&unit.call)
