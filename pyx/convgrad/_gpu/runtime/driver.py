"""Driver calls on plain handles.

PyCUDA cannot make them for memory and streams that are not its own. It also keeps a stack of contexts beside the
driver's, and its `pop` makes the top of that current, whatever the caller had chosen since.
"""

import ctypes as c
from collections.abc import Iterator
from contextlib import contextmanager

from pycuda import driver as _loads_the_library  # noqa: F401

from convgrad._gpu.runtime.streams import LEGACY

_LIBRARY = c.CDLL("libcuda.so.1")
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_CONTEXT_ATTRIBUTE, _DEVICE_ATTRIBUTE = 1, 9
_WITHOUT_TIMING = 2
_RELAXED_CAPTURE = 2
_ACTIVE_CAPTURE = 1
_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1
_MOST_DYNAMIC_SHARED_ATTRIBUTE = 8

LAUNCH_KERNEL = c.cast(_LIBRARY.cuLaunchKernel, c.c_void_p).value or 0


def check(status: int) -> None:
    if status != 0:
        text = c.c_char_p()
        _LIBRARY.cuGetErrorString(status, c.byref(text))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"the GPU driver reports error {status}: {(text.value or b'').decode()}")


def _card(ordinal: int) -> c.c_int:
    card = c.c_int()
    check(_LIBRARY.cuDeviceGet(c.byref(card), ordinal))
    return card


def primary_context(ordinal: int) -> c.c_void_p:
    context = c.c_void_p()
    check(_LIBRARY.cuDevicePrimaryCtxRetain(c.byref(context), _card(ordinal)))
    return context


def push(context: c.c_void_p) -> None:
    check(_LIBRARY.cuCtxPushCurrent_v2(context))


def pop() -> None:
    _LIBRARY.cuCtxPopCurrent_v2(c.byref(c.c_void_p()))


def load_module(cubin: bytes) -> c.c_void_p:
    module = c.c_void_p()
    check(_LIBRARY.cuModuleLoadData(c.byref(module), cubin))
    return module


def find_function(module: c.c_void_p, name: str, shared_bytes: int) -> int:
    function = c.c_void_p()
    check(_LIBRARY.cuModuleGetFunction(c.byref(function), module, name.encode()))
    check(_LIBRARY.cuFuncSetAttribute(function, _MOST_DYNAMIC_SHARED_ATTRIBUTE, shared_bytes))
    return function.value or 0


@contextmanager
def _even_in_a_capture() -> Iterator[None]:
    """While any thread captures a graph, the driver refuses to allocate or free unless it is asked in this mode."""
    mode = c.c_int(_RELAXED_CAPTURE)
    _LIBRARY.cuThreadExchangeStreamCaptureMode(c.byref(mode))
    try:
        yield
    finally:
        _LIBRARY.cuThreadExchangeStreamCaptureMode(c.byref(mode))


def allocate(size: int) -> int:
    address = c.c_uint64()
    with _even_in_a_capture():
        check(_LIBRARY.cuMemAlloc_v2(c.byref(address), c.c_size_t(size)))
    return address.value


def free(address: int) -> None:
    """It waits for the GPU's work, so kernels may still be using the memory."""
    with _even_in_a_capture():
        check(_LIBRARY.cuMemFree_v2(c.c_uint64(address)))


def allocate_in_graph(size: int, stream: int) -> int:
    address = c.c_uint64()
    check(_LIBRARY.cuMemAllocAsync(c.byref(address), c.c_size_t(size), c.c_void_p(stream)))
    return address.value


def free_in_graph(address: int, stream: int) -> None:
    check(_LIBRARY.cuMemFreeAsync(c.c_uint64(address), c.c_void_p(stream)))


def trim_graph_memory(ordinal: int) -> None:
    """The driver keeps what `allocate_in_graph` took for later graphs, until it is asked for it."""
    check(_LIBRARY.cuDeviceGraphMemTrim(_card(ordinal)))


def set_word(address: int, word: int, stream: int) -> None:
    check(_LIBRARY.cuMemsetD32Async(c.c_uint64(address), c.c_uint(word), c.c_size_t(1), c.c_void_p(stream)))


def current_ordinal() -> int | None:
    """The GPU of this thread's context, if it has one."""
    ordinal = c.c_int()
    return None if _LIBRARY.cuCtxGetDevice(c.byref(ordinal)) else ordinal.value


def owner_of(address: int) -> tuple[int, int | None]:
    """The GPU and the context of an allocation. Memory from a stream-ordered pool has no context."""
    ordinal, context = c.c_int(), c.c_void_p()
    check(_LIBRARY.cuPointerGetAttribute(c.byref(ordinal), _DEVICE_ATTRIBUTE, c.c_uint64(address)))
    _LIBRARY.cuPointerGetAttribute(c.byref(context), _CONTEXT_ATTRIBUTE, c.c_uint64(address))
    return ordinal.value, context.value


def is_capturing(stream: int) -> bool:
    if stream == LEGACY:
        return False
    status = c.c_int()
    check(_LIBRARY.cuStreamIsCapturing(c.c_void_p(stream), c.byref(status)))
    return status.value != 0


def capture_of(stream: int) -> tuple[int, c.c_void_p]:
    """The number of a capturing stream's capture, and the graph that it fills."""
    status, number, graph = c.c_int(), c.c_uint64(), c.c_void_p()
    answers = c.byref(status), c.byref(number), c.byref(graph)
    check(_LIBRARY.cuStreamGetCaptureInfo_v2(c.c_void_p(stream), *answers, None, None))
    if status.value != _ACTIVE_CAPTURE:
        raise RuntimeError("an earlier error has spoiled the stream's capture; end it, and begin again")
    return number.value, graph


def call_when_destroyed(graph: c.c_void_p, function: int, argument: int) -> None:
    """Gives the graph a user object, which its copies and executables share. Its destructor is this C function."""
    shared = c.c_void_p()
    destructor = c.c_void_p(argument), c.c_void_p(function)
    check(_LIBRARY.cuUserObjectCreate(c.byref(shared), *destructor, 1, _NO_DESTRUCTOR_SYNC))
    check(_LIBRARY.cuGraphRetainUserObject(graph, shared, 1, _MOVE_REFERENCE))


def record_event(stream: int) -> c.c_void_p:
    event = c.c_void_p()
    check(_LIBRARY.cuEventCreate(c.byref(event), _WITHOUT_TIMING))
    check(_LIBRARY.cuEventRecord(event, c.c_void_p(stream)))
    return event


def release_if_reached(event: c.c_void_p) -> bool:
    reached: bool = _LIBRARY.cuEventQuery(event) != _NOT_READY
    if reached:
        check(_LIBRARY.cuEventDestroy_v2(event))
    return reached


def order_streams(first: int, then: int) -> None:
    """Later work on `then` waits for the work that `first` has been given so far. The caller does not wait.

    A graph can wait for nothing outside itself, nor anything for a graph that has yet to be launched.
    """
    if first != then and is_capturing(first) == is_capturing(then):
        event = record_event(first)
        check(_LIBRARY.cuStreamWaitEvent(c.c_void_p(then), event, 0))
        check(_LIBRARY.cuEventDestroy_v2(event))


def finish_stream(stream: int) -> None:
    check(_LIBRARY.cuStreamSynchronize(c.c_void_p(stream)))


def finish_context() -> None:
    check(_LIBRARY.cuCtxSynchronize())
