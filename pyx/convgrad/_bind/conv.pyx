"""The CPU's entry points for Python, which release the GIL, and the queries for shapes and plans.

The facade has already read the arguments. Arrays are ndarrays in native byte order whose strides are whole
elements, results are writable, and options are tuples in the order of the C structs, as `_bind.pyi` spells out.
"""

from libc.stdint cimport int64_t

from convgrad cimport _entry as entry
from convgrad._core cimport columns as columns_checks, conv as conv_checks
from convgrad.capi cimport (
    CONVGRAD_MAX_RANK, convgrad_branch, convgrad_columns_options, convgrad_conv_options, convgrad_prelu_options,
    convgrad_shape, convgrad_slice_options, convgrad_status, convgrad_tensor, convgrad_unit_options,
)
from convgrad._arguments cimport (
    DescribedBranch, Job, begin, columns_options, conv_options, describe_all, describe_branch, finish, prelu_options,
    read_ints, slice_options, unit_options,
)
from convgrad._core.call cimport NO_DEVICE
from convgrad._core.problem cimport ConvGradProblem
from convgrad._cpu.ops.explain cimport describe_plans
from convgrad._describe cimport Described, describe, describe_outline


cdef tuple as_tuple(const convgrad_shape* shape):
    return tuple([shape.shape[axis] for axis in range(shape.ndim)])


def conv_shape(x, w, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef convgrad_shape shape
    cdef convgrad_conv_options settings = conv_options(options)
    finish(&job, conv_checks.conv_shape(begin(&job), describe(x, &slots[0]), describe(w, &slots[1]), &settings, &shape))
    return as_tuple(&shape)


def conv_transpose_shape(y, w, tuple size, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_conv_options settings = conv_options(options)
    finish(&job, conv_checks.conv_transpose_shape(
        begin(&job), describe(y, &slots[0]), describe(w, &slots[1]), read_ints(size, lengths, 3), &settings, &shape
    ))
    return as_tuple(&shape)


def vol2col_shape(vol, tuple kernel, tuple options):
    cdef Job job
    cdef Described slot
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_columns_options settings = columns_options(options)
    finish(&job, columns_checks.vol2col_shape(
        begin(&job), describe(vol, &slot), read_ints(kernel, lengths, 3), &settings, &shape
    ))
    return as_tuple(&shape)


def col2vol_shape(col, tuple size, tuple options):
    cdef Job job
    cdef Described slot
    cdef int64_t lengths[3]
    cdef convgrad_shape shape
    cdef convgrad_columns_options settings = columns_options(options)
    finish(&job, columns_checks.col2vol_shape(
        begin(&job), describe(col, &slot), read_ints(size, lengths, 3), &settings, &shape
    ))
    return as_tuple(&shape)


def conv_plans(tuple x, tuple w, tuple dy, tuple dx, tuple dw, tuple options):
    cdef Job job
    cdef Described slots[5]
    cdef ConvGradProblem problem
    cdef convgrad_conv_options settings = conv_options(options)
    finish(&job, conv_checks.check_conv_grad(
        begin(&job), NO_DEVICE, describe_outline(x, &slots[0]), describe_outline(w, &slots[1]),
        describe_outline(dy, &slots[2]), describe_outline(dx, &slots[3]), describe_outline(dw, &slots[4]), NULL,
        &settings, &problem,
    ))
    return describe_plans(&problem)


def conv(x, w, bias, y, tuple options):
    cdef Job job
    cdef Described slots[4]
    cdef const convgrad_tensor* tensors[4]
    cdef convgrad_conv_options settings = conv_options(options)
    cdef convgrad_status status
    describe_all((x, w, bias, y), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.conv(&job.context, tensors[0], tensors[1], tensors[2], tensors[3], &settings)
    finish(&job, status)


def conv_transpose(y, w, tuple size, bias, x, tuple options):
    cdef Job job
    cdef Described slots[4]
    cdef const convgrad_tensor* tensors[4]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(size, room, 3)
    cdef convgrad_conv_options settings = conv_options(options)
    cdef convgrad_status status
    describe_all((y, w, bias, x), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.conv_transpose(&job.context, tensors[0], tensors[1], lengths, tensors[2], tensors[3], &settings)
    finish(&job, status)


def conv_grad(x, w, dy, dx, dw, dbias, tuple options):
    cdef Job job
    cdef Described slots[6]
    cdef const convgrad_tensor* tensors[6]
    cdef convgrad_conv_options settings = conv_options(options)
    cdef convgrad_status status
    describe_all((x, w, dy, dx, dw, dbias), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.conv_grad(
            &job.context, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], tensors[5], &settings
        )
    finish(&job, status)


def vol2col(vol, tuple kernel, col, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(kernel, room, 3)
    cdef convgrad_columns_options settings = columns_options(options)
    cdef convgrad_status status
    describe_all((vol, col), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.vol2col(&job.context, tensors[0], lengths, tensors[1], &settings)
    finish(&job, status)


def col2vol(col, tuple size, vol, tuple options):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[3]
    cdef const int64_t* lengths = read_ints(size, room, 3)
    cdef convgrad_columns_options settings = columns_options(options)
    cdef convgrad_status status
    describe_all((col, vol), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.col2vol(&job.context, tensors[0], lengths, tensors[1], &settings)
    finish(&job, status)


def slice_grad(dy, dx, tuple start, tuple step, bint accumulate):
    cdef Job job
    cdef Described slots[2]
    cdef const convgrad_tensor* tensors[2]
    cdef int64_t room[2 * CONVGRAD_MAX_RANK]
    cdef convgrad_slice_options settings = slice_options(start, step, accumulate, room)
    cdef convgrad_status status
    describe_all((dy, dx), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.slice_grad(&job.context, tensors[0], tensors[1], &settings)
    finish(&job, status)


def prelu(x, alpha, y, tuple options):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef convgrad_prelu_options settings = prelu_options(options)
    cdef convgrad_status status
    describe_all((x, alpha, y), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.prelu(&job.context, tensors[0], tensors[1], tensors[2], &settings)
    finish(&job, status)


def prelu_grad(x, alpha, dy, dx, dalpha, tuple options):
    cdef Job job
    cdef Described slots[5]
    cdef const convgrad_tensor* tensors[5]
    cdef convgrad_prelu_options settings = prelu_options(options)
    cdef convgrad_status status
    describe_all((x, alpha, dy, dx, dalpha), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.prelu_grad(&job.context, tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], &settings)
    finish(&job, status)


def resnet_unit(main, shortcut, z, y, mask, tuple options):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef DescribedBranch branches[2]
    cdef const convgrad_branch* first = describe_branch(main, &branches[0])
    cdef const convgrad_branch* second = describe_branch(shortcut, &branches[1])
    cdef convgrad_unit_options settings = unit_options(options, False)
    cdef convgrad_status status
    describe_all((z, y, mask), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.resnet_unit(&job.context, first, second, tensors[0], tensors[1], tensors[2], &settings)
    finish(&job, status)


def resnet_unit_grad(main, shortcut, mask, dy, dz, tuple options, bint accumulate):
    cdef Job job
    cdef Described slots[3]
    cdef const convgrad_tensor* tensors[3]
    cdef DescribedBranch branches[2]
    cdef const convgrad_branch* first = describe_branch(main, &branches[0])
    cdef const convgrad_branch* second = describe_branch(shortcut, &branches[1])
    cdef convgrad_unit_options settings = unit_options(options, accumulate)
    cdef convgrad_status status
    describe_all((mask, dy, dz), slots, tensors)
    begin(&job)
    with nogil:
        status = entry.resnet_unit_grad(&job.context, first, second, tensors[0], tensors[1], tensors[2], &settings)
    finish(&job, status)
