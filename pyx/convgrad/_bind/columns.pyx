"""Binds vol2col and col2vol, and the queries for their shapes."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, convgrad_columns_options, convgrad_context, convgrad_default_columns_options,
    convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, finish_query, passed_for_gpu, read_ints, read_window, table
from convgrad._bind.gpu cimport geometry_of, gpu_call, image_of, view_from
from convgrad._core.call cimport NO_DEVICE
from convgrad._core.columns cimport check_columns, query_shape
from convgrad._core.describe cimport Described, describe
from convgrad._core.problem cimport ColumnsProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.col2vol cimport run_col2vol
from convgrad._cpu.ops.vol2col cimport run_vol2col


cdef convgrad_columns_options read_options(tuple values) except *:
    cdef convgrad_columns_options options = convgrad_default_columns_options(0)
    window, options.axes, options.layout, options.accumulate, options.padding_mode = values
    read_window(window, &options.window)
    return options


cdef plan(launches, const ColumnsProblem* problem, vol, col, bint folds):
    from convgrad._gpu import columns
    cdef int64_t shape[8]
    cdef int axis
    shape[0], shape[1] = problem.vol.shape[0], problem.vol.shape[1]
    for axis in range(3):
        shape[2 + axis], shape[5 + axis] = problem.geometry.axis[axis].kernel, problem.geometry.axis[axis].output
    image, patches = image_of(&problem.vol, vol), view_from(problem.col, col, 8, shape, problem.col_step)
    if folds:
        columns.col2vol(launches, patches, image, geometry_of(&problem.geometry), problem.accumulate)
    else:
        columns.vol2col(launches, image, patches, geometry_of(&problem.geometry))


def rearrange(source, tuple extents, target, tuple options, bint folds=False):
    """vol2col with a kernel, or if it `folds`, col2vol with a size."""
    cdef Verdict verdict
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef ColumnsProblem problem
    cdef convgrad_columns_options settings = read_options(options)
    check_columns(
        begin(&verdict, source), folds, describe(source, &slots[0]), read_ints(extents, lengths, 3),
        describe(target, &slots[1]), &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        call = gpu_call(("columns", options, folds), (source,), (target,))
        if call.launches:
            plan(call.launches, &problem, target if folds else source, source if folds else target, folds)
        return call.run()
    with nogil:
        verdict.status = (run_col2vol if folds else run_vol2col)(&verdict.context, &problem)
    finish(&verdict)


cdef convgrad_status vol2col_from_c(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ColumnsProblem problem
    check_columns(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), False, vol, kernel, col, options, &problem)
    return close_verdict(&verdict, verdict.status or run_vol2col(&verdict.context, &problem))


cdef convgrad_status col2vol_from_c(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ColumnsProblem problem
    check_columns(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), True, col, size, vol, options, &problem)
    return close_verdict(&verdict, verdict.status or run_col2vol(&verdict.context, &problem))


def result_shape(source, tuple extents, tuple options, bint folds=False):
    cdef Verdict verdict
    cdef Described slot
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_columns_options settings = read_options(options)
    open_verdict(&verdict, NULL, NO_DEVICE)
    query_shape(&verdict, folds, describe(source, &slot), read_ints(extents, lengths, 3), &settings, &shape)
    return finish_query(&verdict, &shape)


cdef convgrad_status vol2col_shape_from_c(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel,
    const convgrad_columns_options* options, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    query_shape(open_verdict(&verdict, context, NO_DEVICE), False, vol, kernel, options, shape)
    return close_verdict(&verdict, verdict.status)


cdef convgrad_status col2vol_shape_from_c(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size,
    const convgrad_columns_options* options, convgrad_shape* shape,
) noexcept nogil:
    cdef Verdict verdict
    query_shape(open_verdict(&verdict, context, NO_DEVICE), True, col, size, options, shape)
    return close_verdict(&verdict, verdict.status)


table.vol2col, table.col2vol = vol2col_from_c, col2vol_from_c
table.vol2col_shape, table.col2vol_shape = vol2col_shape_from_c, col2vol_shape_from_c
