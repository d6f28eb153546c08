"""Moves arrays to the GPU, and reads streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convgrad._gpu.runtime.availability import obstacle
from convgrad._gpu.runtime.streams import LEGACY, PER_THREAD, Stream, chosen
from convgrad.ops._arrays import is_on_gpu, read_movable
from convgrad.ops._options import read_index, shown
from convgrad.ops._types import ArrayInput


def move_to_gpu(array: ArrayInput) -> Any:
    if reason := obstacle():
        raise RuntimeError(f"convgrad cannot use the GPU: {reason}")
    from convgrad._gpu.array import upload

    values = read_movable("array", array)
    return values if is_on_gpu(values) else upload(values)


def read_stream(value: Any) -> Stream:
    if hasattr(value, "__cuda_stream__"):
        given = value.__cuda_stream__()[1]
    else:  # PyTorch's name for the handle, CuPy's and PyCUDA's
        given = next((getattr(value, name) for name in ("cuda_stream", "ptr", "handle") if hasattr(value, name)), value)
    handle = read_index("stream", given, "a handle, or a stream of PyCUDA, CuPy or PyTorch")
    if handle == PER_THREAD:
        raise ValueError("stream is the per-thread default stream; expected one that every thread can name")
    if not 0 <= handle < 2**64:
        raise ValueError(f"stream is {shown(handle)}; expected the address of a stream, or 0 for the default one")
    stream = Stream(handle or LEGACY)
    stream.owner = value
    return stream


@contextmanager
def launching_on(stream: Stream) -> Iterator[None]:
    previous = chosen.set(stream)
    try:
        yield
    finally:
        chosen.reset(previous)
