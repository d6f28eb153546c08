"""The stream that this thread's calls launch on. It loads without PyCUDA."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeAlias

Allocator: TypeAlias = Callable[[int], object]  # as `convgrad.cuda.stream` takes it


class Stream(int):
    """A stream's handle, which keeps alive the object that it came from."""

    owner: object = None
    allocator: Allocator | None = None

    @classmethod
    def of(cls, handle: int, owner: object, allocator: Allocator | None = None) -> Self:
        stream = cls(handle or LEGACY)
        stream.owner, stream.allocator = owner, allocator
        return stream


LEGACY = Stream(1)  # the default stream: the same number to the driver, to DLPack and to __cuda_array_interface__
PER_THREAD = Stream(2)

chosen: ContextVar[Stream | None] = ContextVar("chosen", default=None)


def current_stream() -> Stream:
    return chosen.get() or LEGACY
