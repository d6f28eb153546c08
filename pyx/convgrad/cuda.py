"""Moves arrays to an NVIDIA GPU. Every function of convgrad runs there when its operands are there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from convgrad import _gpu
from convgrad._gpu.runtime.availability import obstacle
from convgrad.ops._devices import empty_gpu_caches, launching_on, move_to_gpu, read_stream
from convgrad.ops._types import ArrayInput

__all__ = ["empty_cache", "is_available", "stream", "to_device"]


def is_available() -> bool:
    """Return whether PyCUDA, the driver, nvcc, its host compiler and some GPU all serve.

    `convgrad.show_config` says what does not.
    """
    return obstacle() is None


def to_device(array: ArrayInput) -> Any:
    """Copy a host array to the GPU that is current on this thread, else to the first that serves.

    Its ``get()`` brings it back. Type and memory order are kept.
    An array that is on a GPU already is taken in place.

    Returns
    -------
    A subclass of PyCUDA's ``GPUArray`` that adds ``__dlpack__``.

    Raises
    ------
    RuntimeError
        If no GPU is available. The message names the remedy.
    """
    return move_to_gpu(array)


def empty_cache() -> None:
    """Wait for every GPU that convgrad has used, and give the memory that no array or graph needs back to the driver.

    Without a GPU it does nothing.
    """
    empty_gpu_caches()


def stream(stream: object, *, allocator: Callable[[int], object] | None = None) -> AbstractContextManager[None]:
    """Launch this thread's GPU calls on `stream` inside a ``with`` block.

    There a call does not wait for the arrays that it writes, and can be captured in a CUDA graph.

    Parameters
    ----------
    stream : int, or a stream of PyCUDA, CuPy or PyTorch
        Of the operands' GPU. 0 and 1 are the default stream. One that is given by its handle must outlive the arrays
        that are used on it.
    allocator : function, optional
        Takes a number of bytes, and returns a dense array of as many on that GPU, with ``__cuda_array_interface__``.
        Results and scratch then come from it. It must be ordered by `stream`, as PyTorch's and CuPy's are by their
        current stream, and so must whatever made the other libraries' operands: calls hold none of these.
    """
    return launching_on(read_stream(stream, allocator))


_gpu.unpickle_array = to_device
