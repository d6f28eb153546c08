"""Turns the facade's arguments into the structs of convgrad.h, and a status into an exception."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF, Py_XDECREF

from convgrad.capi cimport (
    CONVGRAD_INDEX_ERROR, CONVGRAD_MAX_RANK, CONVGRAD_MEMORY_ERROR, CONVGRAD_OK, CONVGRAD_TYPE_ERROR,
    CONVGRAD_VALUE_ERROR, convgrad_window,
)
from convgrad._describe cimport describe

import os
import threading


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


cdef convgrad_slice_options slice_options(tuple start, tuple step, bint accumulate, int64_t* room) except *:
    cdef convgrad_slice_options options
    options.size = sizeof(options)
    options.start = read_ints(start, room, CONVGRAD_MAX_RANK)
    options.step = read_ints(step, room + CONVGRAD_MAX_RANK, CONVGRAD_MAX_RANK)
    options.accumulate = accumulate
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
