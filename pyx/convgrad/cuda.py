"""Moves arrays to an NVIDIA GPU. Every function of convgrad runs there when its operands are there."""

from typing import Any

from convgrad import _gpu
from convgrad.ops._devices import move_to_gpu
from convgrad.ops._types import ArrayInput

__all__ = ["is_available", "to_device"]


def is_available() -> bool:
    """Return whether PyCUDA, a driver with a GPU, and nvcc are all there. `convgrad.show_config` says what is not."""
    return _gpu.obstacle() is None


def to_device(array: ArrayInput) -> Any:
    """Copy a host array to the GPU that is current on this thread, else to the first; its ``get()`` brings it back.

    Type and memory order are kept. An array that is on a GPU already is taken in place.

    Returns
    -------
    A subclass of PyCUDA's ``GPUArray`` that adds ``__dlpack__``.

    Raises
    ------
    RuntimeError
        If no GPU is available. The message names the remedy.
    """
    return move_to_gpu(array)


_gpu.unpickle_array = to_device
