"""The stream that this thread's calls launch on. It loads without PyCUDA."""

from contextvars import ContextVar


class Stream(int):
    """A stream's handle, which keeps alive the object that it came from."""

    owner: object = None


LEGACY = Stream(1)  # the default stream: the same number to the driver, to DLPack and to __cuda_array_interface__
PER_THREAD = Stream(2)

chosen: ContextVar[Stream | None] = ContextVar("chosen", default=None)


def current_stream() -> Stream:
    return chosen.get() or LEGACY
