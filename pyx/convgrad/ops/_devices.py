"""Moves arrays to the GPU, gives its memory back, and reads streams."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convgrad._gpu.runtime.availability import obstacle
from convgrad._gpu.runtime.streams import PER_THREAD, Allocator, Stream, chosen
from convgrad.ops._arrays import is_on_gpu, read_movable
from convgrad.ops._options import read_index, shown
from convgrad.ops._types import ArrayInput


def move_to_gpu(array: ArrayInput) -> Any:
    if reason := obstacle():
        raise RuntimeError(f"convgrad cannot use the GPU: {reason}")
    from convgrad._gpu.array import upload

    values = read_movable("array", array)
    return values if is_on_gpu(values) else upload(values)


def empty_gpu_caches() -> None:
    if device := sys.modules.get("convgrad._gpu.runtime.device"):  # else no GPU has been used, and none need start
        device.empty_caches()


def read_stream(value: Any, allocator: Allocator | None) -> Stream:
    if allocator is not None and not callable(allocator):
        raise TypeError(f"allocator is of type {type(allocator).__name__}; expected a function, or None")
    if hasattr(value, "__cuda_stream__"):
        given = value.__cuda_stream__()[1]
    else:  # PyTorch's name for the handle, CuPy's and PyCUDA's
        given = next((getattr(value, name) for name in ("cuda_stream", "ptr", "handle") if hasattr(value, name)), value)
    handle = read_index("stream", given, "a handle, or a stream of PyCUDA, CuPy or PyTorch")
    if handle == PER_THREAD:
        raise ValueError("stream is the per-thread default stream; expected one that every thread can name")
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream is {shown(handle)}; expected the address of a stream, or 0 for the default one")
    return Stream.of(handle, value, allocator)


@contextmanager
def launching_on(stream: Stream) -> Iterator[None]:
    previous = chosen.set(stream)
    try:
        yield
    finally:
        chosen.reset(previous)
