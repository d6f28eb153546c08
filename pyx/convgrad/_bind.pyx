"""The entry points for Python: describes the arguments, releases the GIL and turns a status into an exception.

The facade has already read the arguments. Arrays are ndarrays in native byte order whose strides are whole
elements, results are writable, and options are tuples in the order of the C structs, as `_bind.pyi` spells out.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t

from convgrad cimport _entry as entry
from convgrad._core cimport columns as columns_checks, conv as conv_checks
from convgrad.capi cimport (
    CONVGRAD_INDEX_ERROR, CONVGRAD_MAX_RANK, CONVGRAD_MEMORY_ERROR, CONVGRAD_OK, CONVGRAD_TYPE_ERROR,
    CONVGRAD_VALUE_ERROR, convgrad_branch, convgrad_columns_options, convgrad_context, convgrad_conv_options,
    convgrad_prelu_options, convgrad_shape, convgrad_slice_options, convgrad_status, convgrad_tensor,
    convgrad_unit_options, convgrad_window,
)
from convgrad._core.call cimport NO_DEVICE
from convgrad._core.problem cimport ConvGradProblem
from convgrad._cpu.explain cimport describe_plans
from convgrad._describe cimport Described, describe, describe_outline

import os
import threading


cdef enum:
    BRANCH_TENSORS = 13

cdef struct Job:
    convgrad_context context
    PyObject* interruption  # what a signal handler raised; owned

cdef struct DescribedBranch:
    convgrad_branch branch
    Described slot[BRANCH_TENSORS]

cdef dict EXCEPTIONS = {
    CONVGRAD_VALUE_ERROR: ValueError,
    CONVGRAD_TYPE_ERROR: TypeError,
    CONVGRAD_INDEX_ERROR: IndexError,
    CONVGRAD_MEMORY_ERROR: MemoryError,
}

# Signal handlers run on the main thread only, so no other needs to take the GIL during a call.
cdef unsigned long main_thread = threading.main_thread().ident


def _become_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=_become_main_thread)


cdef int run_signal_handlers(void* argument) noexcept with gil:
    cdef Job* job = <Job*>argument
    if job.interruption == NULL:
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            Py_INCREF(error)
            job.interruption = <PyObject*>error
    return job.interruption != NULL


cdef convgrad_context* begin(Job* job) noexcept:
    job.interruption = NULL
    job.context.size = sizeof(convgrad_context)
    job.context.threads = 0
    job.context.dry_run = False
    job.context.scratch = NULL
    job.context.scratch_bytes = 0
    job.context.poll = NULL
    job.context.poll_argument = job
    job.context.message[0] = 0
    if <unsigned long>PyThread_get_thread_ident() == main_thread:
        job.context.poll = run_signal_handlers
    return &job.context


cdef int finish(Job* job, convgrad_status status) except -1:
    if job.interruption != NULL:
        error = <object>job.interruption
        Py_XDECREF(job.interruption)
        raise error
    if status != CONVGRAD_OK:
        raise EXCEPTIONS.get(status, RuntimeError)(job.context.message.decode("utf-8", "replace"))
    return 0


cdef const int64_t* read_ints(tuple values, int64_t* slot, Py_ssize_t room) except? NULL:
    cdef Py_ssize_t index
    if values is None:
        return NULL
    for index in range(room):
        slot[index] = values[index] if index < len(values) else 0
    return slot


cdef int read_per_axis(object value, int64_t* slot) except -1:
    if type(value) is tuple:
        read_ints(value, slot, 3)
    else:
        slot[0] = slot[1] = slot[2] = <int64_t>value
    return 0


cdef int read_window(tuple values, convgrad_window* window) except -1:
    stride, dilation, before, after, window.same = values
    read_per_axis(stride, window.stride)
    read_per_axis(dilation, window.dilation)
    read_per_axis(before, window.before)
    read_per_axis(after, window.after)
    return 0


cdef convgrad_conv_options conv_options(tuple values) except *:
    cdef convgrad_conv_options options
    options.size = sizeof(options)
    window, options.groups, options.layout, options.algorithm, options.accumulate = values
    read_window(window, &options.window)
    return options


cdef convgrad_columns_options columns_options(tuple values) except *:
    cdef convgrad_columns_options options
    options.size = sizeof(options)
    window, options.axes, options.layout, options.accumulate = values
    read_window(window, &options.window)
    return options


cdef convgrad_prelu_options prelu_options(tuple values) except *:
    cdef convgrad_prelu_options options
    options.size = sizeof(options)
    options.mode, options.layout, options.accumulate = values
    return options


cdef convgrad_unit_options unit_options(tuple values, bint accumulate) except *:
    cdef convgrad_unit_options options
    options.size = sizeof(options)
    options.momentum, options.eps, options.mode, options.relu, options.layout, options.algorithm = values
    options.accumulate = accumulate
    return options


cdef const convgrad_branch* describe_branch(object given, DescribedBranch* described) except? NULL:
    cdef convgrad_branch* branch = &described.branch
    cdef Described* slot = described.slot
    if given is None:
        return NULL
    branch.size = sizeof(convgrad_branch)
    read_window(given.window, &branch.window)
    branch.groups = given.groups
    branch.x = describe(given.x, &slot[0])
    branch.w = describe(given.w, &slot[1])
    branch.scale = describe(given.scale, &slot[2])
    branch.bias = describe(given.bias, &slot[3])
    branch.running_mean = describe(given.running_mean, &slot[4])
    branch.running_var = describe(given.running_var, &slot[5])
    branch.conv = describe(given.conv, &slot[6])
    branch.mean = describe(given.mean, &slot[7])
    branch.invstd = describe(given.invstd, &slot[8])
    branch.dx = describe(given.dx, &slot[9])
    branch.dw = describe(given.dw, &slot[10])
    branch.dscale = describe(given.dscale, &slot[11])
    branch.dbias = describe(given.dbias, &slot[12])
    return branch


cdef int describe_all(tuple arrays, Described* slots, const convgrad_tensor** tensors) except -1:
    cdef Py_ssize_t index
    for index in range(len(arrays)):
        tensors[index] = describe(arrays[index], &slots[index])
    return 0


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
    cdef int64_t starts[CONVGRAD_MAX_RANK]
    cdef int64_t steps[CONVGRAD_MAX_RANK]
    cdef convgrad_slice_options settings
    cdef convgrad_status status
    settings.size = sizeof(settings)
    settings.start = read_ints(start, starts, CONVGRAD_MAX_RANK)
    settings.step = read_ints(step, steps, CONVGRAD_MAX_RANK)
    settings.accumulate = accumulate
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
