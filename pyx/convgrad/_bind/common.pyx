"""What the bindings share: the C table, the start and end of a call, and the readers of windows."""

from cpython.pycapsule cimport PyCapsule_New
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int32_t

from convgrad.capi cimport (
    CONVGRAD_API_CAPSULE, CONVGRAD_API_VERSION, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA, CONVGRAD_INDEX_ERROR,
    CONVGRAD_MEMORY_ERROR, CONVGRAD_OK, CONVGRAD_TYPE_ERROR, CONVGRAD_VALUE_ERROR, convgrad_default_unit_options,
)
from convgrad._core.buffer cimport describe_buffer
from convgrad._core.status cimport open_verdict
from convgrad._cpu.runtime.cores cimport max_threads

import os
import threading

from numpy import ndarray

from convgrad._activations import ACTIVATIONS


# Without `except`, so that a handler's exception stays set until the call has ended.
cdef extern from "Python.h":
    int PyErr_CheckSignals()
    void* PyErr_Occurred()


cdef int32_t get_num_threads() noexcept nogil:
    return max_threads(0)


table.version = CONVGRAD_API_VERSION
table.describe_buffer = describe_buffer
table.get_num_threads = get_num_threads
capsule = PyCapsule_New(&table, CONVGRAD_API_CAPSULE, NULL)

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


cdef int run_signal_handlers(void* _argument) noexcept with gil:
    return PyErr_Occurred() != NULL or PyErr_CheckSignals() != 0


cdef Verdict* begin(Verdict* verdict, object array) noexcept:
    open_verdict(verdict, NULL, CONVGRAD_DEVICE_CPU if type(array) is ndarray else CONVGRAD_DEVICE_CUDA)
    if <unsigned long>PyThread_get_thread_ident() == main_thread:
        verdict.context.poll = run_signal_handlers
    return verdict


cdef bint passed_for_gpu(const Verdict* verdict) except -1:
    finish(verdict)
    return verdict.device == CONVGRAD_DEVICE_CUDA


cdef int finish(const Verdict* verdict) except -1:
    if PyErr_Occurred() != NULL:
        return -1
    if verdict.status != CONVGRAD_OK:
        raise EXCEPTIONS.get(verdict.status, RuntimeError)(verdict.context.message.decode("utf-8", "replace"))
    return 0


cdef tuple finish_query(const Verdict* verdict, const convgrad_shape* shape):
    finish(verdict)
    return tuple([shape.shape[axis] for axis in range(shape.ndim)])


cdef const int64_t* read_ints(tuple values, int64_t* slot, Py_ssize_t room) except? NULL:
    cdef Py_ssize_t index
    if values is None:
        return NULL
    for index in range(room):
        slot[index] = values[index] if index < len(values) else 0
    return slot


cdef convgrad_unit_options read_unit_options(object values, bint accumulate) except *:
    cdef convgrad_unit_options options = convgrad_default_unit_options()
    options.momentum, options.eps, options.mode, options.layout, options.algorithm, options.slope, act = values
    options.activation, options.accumulate = ACTIVATIONS[act].code, accumulate
    return options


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
