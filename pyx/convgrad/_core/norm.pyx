"""What the checks of the fused unit and of `normalize` share: all that comes after the convolution."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from convgrad.capi cimport (
    CONVGRAD_ACT_PRELU, CONVGRAD_ALGORITHM_FAST, CONVGRAD_TYPE_ERROR, CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN,
    CONVGRAD_UNIT_INFER, CONVGRAD_UNIT_TRAIN, CONVGRAD_VALUE_ERROR, convgrad_default_unit_options,
)
from convgrad._core.call cimport OPTIONAL, PARAMETER, READ, WRITE, begin_operands, take
from convgrad._core.geometry cimport as_image, as_vector
from convgrad._core.problem cimport NORM_FROZEN, NORM_INFER, NORM_TRAIN, has_mask, is_smooth
from convgrad._core.status cimport dtype_text, expect_activation, expect_choice, read_struct, refuse, shape_text
from convgrad._core.tensor cimport expect_float, expect_kind, expect_shape, expect_type_of


cdef void begin_norm_check(
    NormCheck* check, Verdict* verdict, bint backward, const convgrad_unit_options* given, NormProblem* problem
) noexcept nogil:
    cdef convgrad_unit_options options = convgrad_default_unit_options()
    read_struct(verdict, "options", given, &options, sizeof(options))
    expect_choice(verdict, "mode", options.mode, CONVGRAD_UNIT_FROZEN if backward else CONVGRAD_UNIT_INFER)
    expect_choice(verdict, "algorithm", options.algorithm, CONVGRAD_ALGORITHM_FAST)
    if not 0 <= options.momentum <= 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "momentum is %g; expected 0 to 1", options.momentum)
    if not 0 <= options.eps < INFINITY:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "eps is %g; expected a finite number, 0 or more", options.eps)
    expect_activation(verdict, options.activation, options.slope)
    if options.accumulate and not backward:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "accumulate is set; expected 0, as the unit only overwrites")
    begin_operands(&check.call, verdict)
    check.options, check.backward = options, backward
    memset(problem, 0, sizeof(NormProblem))
    problem.mode = (
        NORM_TRAIN if options.mode == CONVGRAD_UNIT_TRAIN
        else NORM_FROZEN if options.mode == CONVGRAD_UNIT_FROZEN
        else NORM_INFER
    )
    problem.activation = <int32_t>options.activation
    problem.inputs = problem.group_size = 1
    problem.accumulate = options.accumulate != 0
    problem.momentum, problem.eps, problem.slope = options.momentum, options.eps, options.slope


cdef Image take_output_image(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    """Takes an image of the output's shape and type."""
    cdef Verdict* verdict = check.call.verdict
    cdef Operand* operand = take(&check.call, name, tensor, use)
    expect_shape(verdict, operand, check.shape.ndim, check.shape.shape, "that of the unit's output")
    expect_type_of(verdict, operand, check.x)
    operand.view.present = operand.view.present and not verdict.status  # a wrong rank cannot be lifted
    return as_image(&operand.view, check.frame)


cdef Operand* take_per_channel(NormCheck* check, const char* name, const convgrad_tensor* tensor,
                               int use) noexcept nogil:
    cdef Verdict* verdict = check.call.verdict
    cdef Operand* operand = take(&check.call, name, tensor, use)
    expect_shape(verdict, operand, 1, &check.shape.shape[check.frame.channel_axis], "one value per output channel")
    operand.view.present = operand.view.present and not verdict.status
    return operand


cdef Vector take_parameter(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Operand* operand = take_per_channel(check, name, tensor, use | PARAMETER)
    expect_float(check.call.verdict, operand)
    return as_vector(&operand.view)


cdef Vector take_statistic(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil:
    cdef Operand* operand = take_per_channel(check, name, tensor, use)
    expect_kind(check.call.verdict, operand, statistics_kind(check))
    return as_vector(&operand.view)


cdef Vector take_running(NormCheck* check, const char* name, const convgrad_tensor* tensor) noexcept nogil:
    cdef bint training = check.options.mode == CONVGRAD_UNIT_TRAIN
    cdef Operand* operand = take_per_channel(check, name, tensor, WRITE if training else PARAMETER)
    if not training:
        expect_float(check.call.verdict, operand)
    elif operand.view.present and operand.view.kind != FLOAT32 and operand.view.kind != FLOAT64:
        refuse(check.call.verdict, CONVGRAD_TYPE_ERROR,
               "%s has type %s; expected float32 or float64, as training updates it in place",
               name, dtype_text(operand.dtype).chars)
    return as_vector(&operand.view)


cdef void take_mask(NormCheck* check, const convgrad_tensor* mask, int64_t size, NormProblem* problem) noexcept nogil:
    if check.options.mode == CONVGRAD_UNIT_INFER or not has_mask(problem.activation):
        return
    cdef Verdict* verdict = check.call.verdict
    cdef Operand* operand = take(&check.call, "saved.mask", mask, READ if check.backward else WRITE)
    expect_shape(verdict, operand, 1, &size, "one bit per output")
    if verdict.status:
        return
    if operand.dtype.code != CONVGRAD_UINT or operand.view.itemsize != 1:
        refuse(verdict, CONVGRAD_TYPE_ERROR, "saved.mask has type %s; expected uint8", dtype_text(operand.dtype).chars)
    if size > 1 and operand.view.step[0] != 1:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "saved.mask has a stride of %lld; expected 1", operand.view.step[0])
    problem.mask = <uint8_t*>operand.view.data


cdef void take_slopes(NormCheck* check, NormProblem* problem) noexcept nogil:
    if problem.activation != CONVGRAD_ACT_PRELU:
        return
    problem.alpha = take_parameter(check, "alpha", check.options.alpha, READ)
    if check.backward:
        problem.input[0].dalpha = take_statistic(check, 'out for "alpha"', check.options.dalpha, WRITE | OPTIONAL)


cdef void take_images(
    NormCheck* check, const convgrad_tensor* z, const convgrad_tensor* y_or_dy, const convgrad_tensor* dz,
    NormProblem* problem,
) noexcept nogil:
    if reads_argument(check, problem):
        problem.z = take_output_image(check, "z", z, READ if dz else READ | OPTIONAL)
    if check.backward:
        problem.y = take_output_image(check, "dy", y_or_dy, READ)
        problem.dz = take_output_image(check, 'out for "z"', dz, WRITE | OPTIONAL)
    else:
        problem.y = take_output_image(check, "out", y_or_dy, WRITE)


cdef bint reads_argument(const NormCheck* check, const NormProblem* problem) noexcept nogil:
    return not check.backward or is_smooth(problem.activation)


cdef void expect_batch(NormCheck* check, const NormProblem* problem) noexcept nogil:
    cdef const int64_t* shape = problem.y.shape
    if problem.mode == NORM_TRAIN and shape[0] * shape[2] * shape[3] * shape[4] == 1:
        refuse(check.call.verdict, CONVGRAD_VALUE_ERROR,
               'x gives an output of shape %s, with one value per channel; expected more than one in mode "train"',
               shape_text(check.shape.ndim, check.shape.shape).chars)
