"""Binds vol2col and col2vol, and the queries for their shapes."""

from libc.stdint cimport int64_t

from convgrad.capi cimport (
    CONVGRAD_DEVICE_CPU, convgrad_columns_options, convgrad_context, convgrad_default_columns_options,
    convgrad_default_context, convgrad_shape, convgrad_status, convgrad_tensor,
)
from convgrad._bind.common cimport begin, finish, finish_query, passed_for_gpu, read_ints, read_window, table
from convgrad._bind.gpu cimport geometry_of, image_of, launching, view_from
from convgrad._core cimport columns as checks
from convgrad._core.describe cimport Described, describe
from convgrad._core.problem cimport ColumnsProblem
from convgrad._core.status cimport Verdict, close_verdict, open_verdict
from convgrad._cpu.ops.col2vol cimport run_col2vol
from convgrad._cpu.ops.vol2col cimport run_vol2col


cdef convgrad_columns_options read_options(tuple values) except *:
    cdef convgrad_columns_options options = convgrad_default_columns_options(0)
    window, options.axes, options.layout, options.accumulate = values
    read_window(window, &options.window)
    return options


cdef launch(const ColumnsProblem* problem, vol, col, bint folds):
    from convgrad._gpu import columns
    cdef int64_t shape[8]
    cdef int axis
    shape[0], shape[1] = problem.vol.shape[0], problem.vol.shape[1]
    for axis in range(3):
        shape[2 + axis], shape[5 + axis] = problem.geometry.axis[axis].kernel, problem.geometry.axis[axis].output
    image, patches = image_of(&problem.vol, vol), view_from(problem.col, col, 8, shape, problem.col_step)
    if folds:
        with launching((col,), (vol,)) as launches:
            columns.col2vol(launches, patches, image, geometry_of(&problem.geometry), problem.accumulate)
    else:
        with launching((vol,), (col,)) as launches:
            columns.vol2col(launches, image, patches, geometry_of(&problem.geometry))


def vol2col(vol, tuple kernel, col, tuple options):
    cdef Verdict verdict
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef ColumnsProblem problem
    cdef convgrad_columns_options settings = read_options(options)
    checks.check_vol2col(
        begin(&verdict, vol), describe(vol, &slots[0]), read_ints(kernel, lengths, 3), describe(col, &slots[1]),
        &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        return launch(&problem, vol, col, False)
    with nogil:
        verdict.status = run_vol2col(&verdict.context, &problem)
    finish(&verdict.context, verdict.status)


cdef convgrad_status vol2col_from_c(
    convgrad_context* context, const convgrad_tensor* vol, const int64_t* kernel, const convgrad_tensor* col,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ColumnsProblem problem
    checks.check_vol2col(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), vol, kernel, col, options, &problem)
    return close_verdict(&verdict, verdict.status or run_vol2col(&verdict.context, &problem))


def col2vol(col, tuple size, vol, tuple options):
    cdef Verdict verdict
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef ColumnsProblem problem
    cdef convgrad_columns_options settings = read_options(options)
    checks.check_col2vol(
        begin(&verdict, col), describe(col, &slots[0]), read_ints(size, lengths, 3), describe(vol, &slots[1]),
        &settings, &problem,
    )
    if passed_for_gpu(&verdict):
        return launch(&problem, vol, col, True)
    with nogil:
        verdict.status = run_col2vol(&verdict.context, &problem)
    finish(&verdict.context, verdict.status)


cdef convgrad_status col2vol_from_c(
    convgrad_context* context, const convgrad_tensor* col, const int64_t* size, const convgrad_tensor* vol,
    const convgrad_columns_options* options,
) noexcept nogil:
    cdef Verdict verdict
    cdef ColumnsProblem problem
    checks.check_col2vol(open_verdict(&verdict, context, CONVGRAD_DEVICE_CPU), col, size, vol, options, &problem)
    return close_verdict(&verdict, verdict.status or run_col2vol(&verdict.context, &problem))


cdef tuple result_shape(source, tuple extents, tuple options, bint folds):
    cdef convgrad_context context = convgrad_default_context()
    cdef Described slot
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_columns_options settings = read_options(options)
    query = table.col2vol_shape if folds else table.vol2col_shape
    status = query(&context, describe(source, &slot), read_ints(extents, lengths, 3), &settings, &shape)
    return finish_query(&context, status, &shape)


def vol2col_shape(vol, tuple kernel, tuple options):
    return result_shape(vol, kernel, options, False)


def col2vol_shape(col, tuple size, tuple options):
    return result_shape(col, size, options, True)


table.vol2col, table.col2vol = vol2col_from_c, col2vol_from_c
table.vol2col_shape, table.col2vol_shape = checks.vol2col_shape, checks.col2vol_shape
