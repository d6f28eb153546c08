"""Binds conv, conv_transpose and conv_grad, and the queries for their shapes and plans."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_ACT_NONE, CONVGRAD_DEVICE_CPU, CONVGRAD_OK, convgrad_context, convgrad_conv_options,
    convgrad_default_conv_options, convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, finish_query, passed_for_gpu, read_ints, read_window, table
from convgrad._bind.gpu cimport geometry_of, gpu_call, image_of, vector_of
from convgrad._core cimport conv as checks
from convgrad._core.call cimport NO_DEVICE
from convgrad._core.describe cimport Described, describe, describe_outline
from convgrad._core.problem cimport ConvGradProblem, ConvProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.conv cimport run_conv, run_conv_grad, run_conv_transpose
from convgrad._cpu.ops.explain cimport describe_plans


cdef convgrad_conv_options read_options(tuple values) except *:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    window, options.groups, options.layout, options.algorithm, options.accumulate, options.padding_mode = values
    read_window(window, &options.window)
    return options


cdef plan_image_pass(launches, const ConvProblem* problem, source, w, bias, target, bint transposed):
    from convgrad._gpu.conv import image_pass
    read = image_of(&problem.y if transposed else &problem.x, source)
    written = image_of(&problem.x if transposed else &problem.y, target)
    image_pass(
        launches, read, image_of(&problem.w, w), written, geometry_of(&problem.geometry), backward=transposed,
        bias=vector_of(bias), activation=problem.activation, slope=problem.slope, accumulate=problem.accumulate,
    )


def conv(source, w, bias, target, tuple options, bint transposed=False, tuple size=None,
         int activation=CONVGRAD_ACT_NONE, double slope=0):
    cdef Verdict verdict
    cdef Described slots[4]
    cdef int64_t lengths[3]
    cdef ConvProblem problem
    cdef convgrad_conv_options settings = read_options(options)
    settings.activation, settings.slope = activation, slope
    checks.check_conv(
        begin(&verdict, source), transposed, describe(source, &slots[0]), describe(w, &slots[1]),
        read_ints(size, lengths, 3), describe(bias, &slots[2]), describe(target, &slots[3]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        call = gpu_call(("conv", options, transposed, activation, slope), (source, w, bias), (target,))
        if call.launches:
            plan_image_pass(call.launches, &problem, source, w, bias, target, transposed)
        return call.run()
    with nogil:
        verdict.status = (run_conv_transpose if transposed else run_conv)(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status conv_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ConvProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    checks.check_conv(&verdict, False, x, w, NULL, bias, y, options, &problem)
    return close_verdict(&verdict, verdict.status or run_conv(&verdict.context, &problem))


cdef convgrad_status conv_transpose_from_c(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ConvProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    checks.check_conv(&verdict, True, y, w, size, bias, x, options, &problem)
    return close_verdict(&verdict, verdict.status or run_conv_transpose(&verdict.context, &problem))


cdef convgrad_status run_wanted(convgrad_context* context, const ConvGradProblem* problem) noexcept nogil:
    if problem.dx.present or problem.dw.present or problem.dbias.present:
        return run_conv_grad(context, problem)
    return CONVGRAD_OK


cdef plan_gradients(launches, const ConvGradProblem* problem, x, w, dy, dx, dw, dbias):
    from convgrad._gpu.bias import bias_grad
    from convgrad._gpu.conv import gradients
    upstream = image_of(&problem.dy, dy)
    gradients(
        launches, image_of(&problem.x, x), image_of(&problem.w, w), upstream, image_of(&problem.dx, dx),
        image_of(&problem.dw, dw), geometry_of(&problem.geometry), problem.accumulate,
    )
    if dbias is not None:
        bias_grad(launches, upstream, vector_of(dbias), problem.accumulate)


def conv_grad(x, w, dy, dx, dw, dbias, tuple options):
    """x and w may be shapes."""
    cdef Verdict verdict
    cdef Described slots[6]
    cdef ConvGradProblem problem
    cdef convgrad_conv_options settings = read_options(options)
    checks.check_conv_grad(
        begin(&verdict, dy), describe(x, &slots[0]), describe(w, &slots[1]), describe(dy, &slots[2]),
        describe(dx, &slots[3]), describe(dw, &slots[4]), describe(dbias, &slots[5]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        call = gpu_call(("conv_grad", options), (x, w, dy), (dx, dw, dbias))
        if call.launches:
            plan_gradients(call.launches, &problem, x, w, dy, dx, dw, dbias)
        return call.run()
    with nogil:
        verdict.status = run_wanted(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status conv_grad_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* dy,
    const convgrad_tensor* dx, const convgrad_tensor* dw, const convgrad_tensor* dbias,
    const convgrad_conv_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ConvGradProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    checks.check_conv_grad(&verdict, x, w, dy, dx, dw, dbias, options, &problem)
    return close_verdict(&verdict, verdict.status or run_wanted(&verdict.context, &problem))


def conv_shape(source, w, tuple options, bint transposed=False, tuple size=None):
    cdef Verdict verdict
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_conv_options settings = read_options(options)
    checks.query_shape(
        open_verdict(&verdict, NULL, NO_DEVICE), transposed, describe(source, &slots[0]), describe(w, &slots[1]),
        read_ints(size, lengths, 3), &settings, &shape,
    )
    return finish_query(&verdict, &shape)


cdef convgrad_status conv_shape_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w,
    const convgrad_conv_options* options, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    checks.query_shape(open_verdict(&verdict, context, NO_DEVICE), False, x, w, NULL, options, shape)
    return close_verdict(&verdict, verdict.status)


cdef convgrad_status conv_transpose_shape_from_c(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_conv_options* options, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    checks.query_shape(open_verdict(&verdict, context, NO_DEVICE), True, y, w, size, options, shape)
    return close_verdict(&verdict, verdict.status)


def conv_plans(tuple x, tuple w, tuple dy, tuple dx, tuple dw, tuple options):
    """Each operand is (shape, strides in elements, dtype)."""
    cdef Verdict verdict
    cdef Described slots[5]
    cdef ConvGradProblem problem
    cdef convgrad_conv_options settings = read_options(options)
    checks.check_conv_grad(
        open_verdict(&verdict, NULL, NO_DEVICE), describe_outline(x, &slots[0]), describe_outline(w, &slots[1]),
        describe_outline(dy, &slots[2]), describe_outline(dx, &slots[3]), describe_outline(dw, &slots[4]), NULL,
        &settings, &problem,
    )
    finish(&verdict)
    return describe_plans(&problem)


table.conv, table.conv_transpose, table.conv_grad = conv_from_c, conv_transpose_from_c, conv_grad_from_c
table.conv_shape, table.conv_transpose_shape = conv_shape_from_c, conv_transpose_shape_from_c
