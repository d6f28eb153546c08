"""Driver calls on plain handles.

PyCUDA cannot make them for memory and streams that are not its own. It also keeps a stack of contexts beside the
driver's, and its `pop` makes the top of that current, whatever the caller had chosen since.
"""

import ctypes as c

from pycuda import driver as _loads_the_library  # noqa: F401

from convgrad._gpu.runtime.streams import LEGACY

_LIBRARY = c.CDLL("libcuda.so.1")
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_CONTEXT_ATTRIBUTE, _DEVICE_ATTRIBUTE = 1, 9
_WITHOUT_TIMING = 2
_RELAXED_CAPTURE = 2
_MOST_DYNAMIC_SHARED_ATTRIBUTE = 8

LAUNCH_KERNEL = c.cast(_LIBRARY.cuLaunchKernel, c.c_void_p).value or 0


def check(status: int) -> None:
    if status != 0:
        text = c.c_char_p()
        _LIBRARY.cuGetErrorString(status, c.byref(text))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"the GPU driver reports error {status}: {(text.value or b'').decode()}")


def primary_context(ordinal: int) -> c.c_void_p:
    card, context = c.c_int(), c.c_void_p()
    check(_LIBRARY.cuDeviceGet(c.byref(card), ordinal))
    check(_LIBRARY.cuDevicePrimaryCtxRetain(c.byref(context), card))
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


def allocate(size: int) -> int:
    """It may be called while a graph is captured."""
    address, mode = c.c_uint64(), c.c_int(_RELAXED_CAPTURE)
    _LIBRARY.cuThreadExchangeStreamCaptureMode(c.byref(mode))
    status = _LIBRARY.cuMemAlloc_v2(c.byref(address), c.c_size_t(size))
    _LIBRARY.cuThreadExchangeStreamCaptureMode(c.byref(mode))
    check(status)
    return address.value


def allocate_in_graph(size: int, stream: int) -> int:
    address = c.c_uint64()
    check(_LIBRARY.cuMemAllocAsync(c.byref(address), c.c_size_t(size), c.c_void_p(stream)))
    return address.value


def free_in_graph(address: int, stream: int) -> None:
    check(_LIBRARY.cuMemFreeAsync(c.c_uint64(address), c.c_void_p(stream)))


def set_word(address: int, word: int, stream: int) -> None:
    check(_LIBRARY.cuMemsetD32Async(c.c_uint64(address), c.c_uint(word), c.c_size_t(1), c.c_void_p(stream)))


def free(address: int) -> None:
    check(_LIBRARY.cuMemFree_v2(c.c_uint64(address)))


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
