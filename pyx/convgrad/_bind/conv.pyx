"""Binds conv, conv_transpose and conv_grad, and the queries for their shapes and plans."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, CONVGRAD_OK, convgrad_context, convgrad_conv_options, convgrad_default_context,
    convgrad_default_conv_options, convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, finish_query, passed_for_gpu, read_ints, read_window, table
from convgrad._bind.gpu cimport geometry_of, image_of, launching, vector_of
from convgrad._core cimport conv as checks
from convgrad._core.call cimport NO_DEVICE
from convgrad._core.describe cimport Described, describe, describe_outline
from convgrad._core.problem cimport ConvGradProblem, ConvProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.conv cimport run_conv, run_conv_grad, run_conv_transpose
from convgrad._cpu.ops.explain cimport describe_plans


cdef convgrad_conv_options read_options(tuple values) except *:
    cdef convgrad_conv_options options = convgrad_default_conv_options()
    window, options.groups, options.layout, options.algorithm, options.accumulate = values
    read_window(window, &options.window)
    return options


cdef launch_image_pass(const ConvProblem* problem, x, w, bias, y, bint backward):
    from convgrad._gpu.conv import image_pass
    images = image_of(&problem.x, x), image_of(&problem.y, y)
    source, result = images[::-1] if backward else images
    with (launching((y, w, bias), (x,)) if backward else launching((x, w, bias), (y,))) as launches:
        image_pass(
            launches, source, image_of(&problem.w, w), result, geometry_of(&problem.geometry), backward=backward,
            bias=vector_of(bias), accumulate=problem.accumulate,
        )


def conv(x, w, bias, y, tuple options):
    cdef Verdict verdict
    cdef Described slots[4]
    cdef ConvProblem problem
    cdef convgrad_conv_options settings = read_options(options)
    checks.check_conv(
        begin(&verdict, x), describe(x, &slots[0]), describe(w, &slots[1]), describe(bias, &slots[2]),
        describe(y, &slots[3]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        return launch_image_pass(&problem, x, w, bias, y, False)
    with nogil:
        verdict.status = run_conv(&verdict.context, &problem)
    finish(&verdict.context, verdict.status)


cdef convgrad_status conv_from_c(
    convgrad_context* context, const convgrad_tensor* x, const convgrad_tensor* w, const convgrad_tensor* bias,
    const convgrad_tensor* y, const convgrad_conv_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ConvProblem problem
    checks.check_conv(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), x, w, bias, y, options, &problem)
    return close_verdict(&verdict, verdict.status or run_conv(&verdict.context, &problem))


def conv_transpose(y, w, tuple size, bias, x, tuple options):
    cdef Verdict verdict
    cdef Described slots[4]
    cdef int64_t lengths[3]
    cdef ConvProblem problem
    cdef convgrad_conv_options settings = read_options(options)
    checks.check_conv_transpose(
        begin(&verdict, y), describe(y, &slots[0]), describe(w, &slots[1]), read_ints(size, lengths, 3),
        describe(bias, &slots[2]), describe(x, &slots[3]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        return launch_image_pass(&problem, x, w, bias, y, True)
    with nogil:
        verdict.status = run_conv_transpose(&verdict.context, &problem)
    finish(&verdict.context, verdict.status)


cdef convgrad_status conv_transpose_from_c(
    convgrad_context* context, const convgrad_tensor* y, const convgrad_tensor* w, const int64_t* size,
    const convgrad_tensor* bias, const convgrad_tensor* x, const convgrad_conv_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ConvProblem problem
    open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU)
    checks.check_conv_transpose(&verdict, y, w, size, bias, x, options, &problem)
    return close_verdict(&verdict, verdict.status or run_conv_transpose(&verdict.context, &problem))


cdef convgrad_status run_wanted(convgrad_context* context, const ConvGradProblem* problem) noexcept nogil:
    if problem.dx.present or problem.dw.present or problem.dbias.present:
        return run_conv_grad(context, problem)
    return CONVGRAD_OK


cdef launch_gradients(const ConvGradProblem* problem, x, w, dy, dx, dw, dbias):
    from convgrad._gpu.bias import bias_grad
    from convgrad._gpu.conv import gradients
    upstream = image_of(&problem.dy, dy)
    with launching((x, w, dy), (dx, dw, dbias)) as launches:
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
        return launch_gradients(&problem, x, w, dy, dx, dw, dbias)
    with nogil:
        verdict.status = run_wanted(&verdict.context, &problem)
    finish(&verdict.context, verdict.status)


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


def conv_shape(x, w, tuple options):
    cdef convgrad_context context = convgrad_default_context()
    cdef Described slots[2]
    cdef convgrad_shape shape
    cdef convgrad_conv_options settings = read_options(options)
    status = checks.conv_shape(&context, describe(x, &slots[0]), describe(w, &slots[1]), &settings, &shape)
    return finish_query(&context, status, &shape)


def conv_transpose_shape(y, w, tuple size, tuple options):
    cdef convgrad_context context = convgrad_default_context()
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_conv_options settings = read_options(options)
    status = checks.conv_transpose_shape(
        &context, describe(y, &slots[0]), describe(w, &slots[1]), read_ints(size, lengths, 3), &settings, &shape
    )
    return finish_query(&context, status, &shape)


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
    finish(&verdict.context, verdict.status)
    return describe_plans(&problem)


table.conv, table.conv_transpose, table.conv_grad = conv_from_c, conv_transpose_from_c, conv_grad_from_c
table.conv_shape, table.conv_transpose_shape = checks.conv_shape, checks.conv_transpose_shape
