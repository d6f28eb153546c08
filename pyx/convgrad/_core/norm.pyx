"""What the checks of the fused unit and of `normalize` share: all that comes after the convolution."""

from libc.math cimport INFINITY, isfinite
from libc.stdint cimport uint8_t
from libc.string cimport memset

from convgrad.capi cimport (
    CONVGRAD_ACT_GELU, CONVGRAD_ACT_NONE, CONVGRAD_ACT_RELU, CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_TYPE_ERROR,
    CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_INFER, CONVGRAD_UNIT_TRAIN, CONVGRAD_VALUE_ERROR,
    convgrad_default_unit_options,
)
from convgrad._core.call cimport OPTIONAL, READ, WRITE, open_call, take
from convgrad._core.geometry cimport as_image, as_vector
from convgrad._core.problem cimport UNIT_FROZEN, UNIT_INFER, UNIT_TRAIN, has_mask, is_smooth
from convgrad._core.status cimport dtype_text, expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport expect_float, expect_kind, expect_shape, expect_type_of
from convgrad._core.versions cimport UNIT_OPTIONS_SIZES


cdef void begin_unit(
    Unit* unit, Verdict* verdict, bint backward, const convgrad_unit_options* given, UnitProblem* problem
) noexcept nogil:
    cdef convgrad_unit_options options = convgrad_default_unit_options()
    read_struct(verdict, "options", given, UNIT_OPTIONS_SIZES, &options)
    expect_choice(verdict, "mode", options.mode, CONVGRAD_UNIT_FROZEN if backward else CONVGRAD_UNIT_INFER)
    expect_choice(verdict, "algorithm", options.algorithm, CONVGRAD_ALGORITHM_DIRECT)
    if not 0 <= options.momentum <= 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "momentum is %g; expected 0 to 1", options.momentum)
    if not 0 <= options.eps < INFINITY:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "eps is %g; expected a finite number, 0 or more", options.eps)
    expect_choice(verdict, "activation", options.activation, CONVGRAD_ACT_GELU)
    if not isfinite(options.slope):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "slope is %g; expected a finite number", options.slope)
    if options.accumulate and not backward:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as the unit only overwrites")
    open_call(&unit.call, verdict)
    unit.options, unit.backward = options, backward
    memset(problem, 0, sizeof(UnitProblem))
    problem.mode = (
        UNIT_TRAIN if options.mode == CONVGRAD_UNIT_TRAIN
        else UNIT_FROZEN if options.mode == CONVGRAD_UNIT_FROZEN
        else UNIT_INFER
    )
    problem.activation = options.activation or (<int>CONVGRAD_ACT_RELU if options.relu else <int>CONVGRAD_ACT_NONE)
    problem.branches = problem.group_size = 1
    problem.direct_only = options.algorithm == CONVGRAD_ALGORITHM_DIRECT
    problem.accumulate = options.accumulate != 0
    problem.momentum, problem.eps, problem.slope = options.momentum, options.eps, options.slope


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


cdef Vector take_parameter(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Operand* operand = take_per_channel(unit, name, tensor, use)
    expect_float(unit.call.verdict, operand)
    return as_vector(&operand.view)


cdef Vector take_statistic(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Operand* operand = take_per_channel(unit, name, tensor, use)
    expect_kind(unit.call.verdict, operand, statistics_kind(unit))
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


cdef void take_mask(Unit* unit, const convgrad_tensor* mask, int64_t size, UnitProblem* problem) noexcept nogil:
    if unit.options.mode == CONVGRAD_UNIT_INFER or not has_mask(problem.activation):
        return
    cdef Verdict* verdict = unit.call.verdict
    cdef Operand* operand = take(&unit.call, "saved.mask", mask, READ if unit.backward else WRITE)
    expect_shape(verdict, operand, 1, &size, "one bit per output")
    if verdict.status:
        return
    if operand.dtype.code != CONVGRAD_UINT or operand.view.itemsize != 1:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "saved.mask has type %s; expected uint8", dtype_text(operand.dtype).chars)
    if size > 1 and operand.view.step[0] != 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "saved.mask has a stride of %lld; expected 1", operand.view.step[0])
    problem.mask = <uint8_t*>operand.view.data


cdef void take_images(
    Unit* unit, const convgrad_tensor* z, const convgrad_tensor* y_or_dy, const convgrad_tensor* dz,
    UnitProblem* problem,
) noexcept nogil:
    if reads_argument(unit, problem):
        problem.z = take_output_image(unit, "z", z, READ if dz else READ | OPTIONAL)
    if unit.backward:
        problem.y = take_output_image(unit, "dy", y_or_dy, READ)
        problem.dz = take_output_image(unit, 'out for "z"', dz, WRITE | OPTIONAL)
    else:
        problem.y = take_output_image(unit, "out", y_or_dy, WRITE)


cdef bint reads_argument(const Unit* unit, const UnitProblem* problem) noexcept nogil:
    return not unit.backward or is_smooth(problem.activation)


cdef void expect_batch(Unit* unit, const UnitProblem* problem) noexcept nogil:
    cdef const int64_t* shape = problem.y.shape
    if problem.mode == UNIT_TRAIN and shape[0] * shape[2] * shape[3] * shape[4] == 1:
        refuse(unit.call.verdict, CONVGRAD_VALUE_ERROR,
               'x gives an output of shape %s, with one value per channel; expected more than one in mode "train"',
               shape_text(unit.shape.ndim, unit.shape.shape).chars)
