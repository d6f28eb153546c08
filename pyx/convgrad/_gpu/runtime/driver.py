"""Driver calls on plain handles, which PyCUDA cannot make for memory and streams that are not its own."""

import ctypes as c

from pycuda import driver as _loads_the_library  # noqa: F401

DEFAULT_STREAM = 1  # the legacy one: the same number to the driver, to DLPack and to __cuda_array_interface__

_LIBRARY = c.CDLL("libcuda.so.1")
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_CONTEXT_ATTRIBUTE, _DEVICE_ATTRIBUTE = 1, 9
_WITHOUT_TIMING = 2


def _check(status: int) -> None:
    if status != 0:
        text = c.c_char_p()
        _LIBRARY.cuGetErrorString(status, c.byref(text))
        error = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"the GPU driver reports error {status}: {(text.value or b'').decode()}")


def allocate(size: int) -> int:
    address = c.c_uint64()
    _check(_LIBRARY.cuMemAlloc_v2(c.byref(address), c.c_size_t(size)))
    return address.value


def free(address: int) -> None:
    _check(_LIBRARY.cuMemFree_v2(c.c_uint64(address)))


def current_ordinal() -> int:
    """The GPU of this thread's context, or 0 if it has none."""
    ordinal = c.c_int()
    _LIBRARY.cuCtxGetDevice(c.byref(ordinal))
    return ordinal.value


def owner_of(address: int) -> tuple[int, int | None]:
    """The GPU and the context of an allocation. Memory from a stream-ordered pool has no context."""
    ordinal, context = c.c_int(), c.c_void_p()
    _check(_LIBRARY.cuPointerGetAttribute(c.byref(ordinal), _DEVICE_ATTRIBUTE, c.c_uint64(address)))
    _LIBRARY.cuPointerGetAttribute(c.byref(context), _CONTEXT_ATTRIBUTE, c.c_uint64(address))
    return ordinal.value, context.value


def record_event(stream: int) -> c.c_void_p:
    event = c.c_void_p()
    _check(_LIBRARY.cuEventCreate(c.byref(event), _WITHOUT_TIMING))
    _check(_LIBRARY.cuEventRecord(event, c.c_void_p(stream)))
    return event


def release_if_reached(event: c.c_void_p) -> bool:
    reached: bool = _LIBRARY.cuEventQuery(event) != _NOT_READY
    if reached:
        _check(_LIBRARY.cuEventDestroy_v2(event))
    return reached


def order_streams(first: int, then: int) -> None:
    """Later work on `then` waits for the work that `first` has been given so far. The caller does not wait."""
    if first != then:
        event = record_event(first)
        _check(_LIBRARY.cuStreamWaitEvent(c.c_void_p(then), event, 0))
        _check(_LIBRARY.cuEventDestroy_v2(event))


def finish_stream(stream: int) -> None:
    _check(_LIBRARY.cuStreamSynchronize(c.c_void_p(stream)))
