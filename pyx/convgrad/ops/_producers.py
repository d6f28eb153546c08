"""Gets at the memory of other libraries' arrays."""

from typing import Any

import numpy as np

from convgrad._core.describe import address_of
from convgrad._core.dlpack import CUDA_DEVICES, HOST_DEVICES, import_capsule, request_capsule
from convgrad._gpu.runtime.availability import obstacle
from convgrad.ops._types import Array


def borrow(name: str, value: Any) -> Any:
    """An ndarray subclass or device array itself, or a view of a DLPack producer; None for any other object."""
    if isinstance(value, np.ndarray) or hasattr(type(value), "_is_device_array"):
        return value
    has_dlpack = hasattr(value, "__dlpack__")
    if has_dlpack and hasattr(value, "is_neg") and value.is_neg():
        # PyTorch exports a lazily negated view without its sign.
        raise TypeError(f"{name} is a lazily negated {type(value).__name__}; expected {name}.resolve_neg()")
    try:
        kind, ordinal = (
            value.__dlpack_device__() if has_dlpack and hasattr(value, "__dlpack_device__") else (None, None)
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, BufferError) and _is_sharded_over_the_host(value):
            return None
        raise unreadable(name, value, error) from error
    if hasattr(value, "__cuda_array_interface__") if kind is None else kind in CUDA_DEVICES:
        return _borrow_from_gpu(name, value, ordinal)
    if kind is not None and kind not in HOST_DEVICES:
        raise TypeError(f"{name} is a {type(value).__name__} in device memory; expected host or CUDA memory")
    if not has_dlpack:
        return None
    try:
        return import_capsule(request_capsule(value))
    except (BufferError, RuntimeError, TypeError) as error:
        # A producer may refuse an array that DLPack cannot describe, yet offer it another way.
        if hasattr(value, "__array__") and not getattr(value, "requires_grad", False):
            return None
        raise unreadable(name, value, error) from error


def own_memory(name: str, value: Any) -> Array:
    """A view through which `value` would see a write."""
    array = _view_of(name, value)
    if isinstance(array, np.ndarray) and array is not value and array.size and not _writes_to_a_file(array):
        # A producer may copy without saying so. Then a second view lies elsewhere, as the first is still held.
        second = _view_of(name, value)
        if address_of(np.asarray(array)) != address_of(np.asarray(second)):
            raise _unwritable(name, value)
    return array


def is_lazy(value: Any) -> bool:
    """Whether it is a Dask collection of numbers. xarray's objects have a graph only over Dask."""
    return hasattr(value, "__dask_graph__") and hasattr(value, "__array__") and value.__dask_graph__() is not None


def is_immutable(value: Any) -> bool:
    """An unversioned capsule, such as JAX's, cannot say that it is read-only. The buffer protocol can."""
    try:
        return memoryview(value).readonly
    except TypeError:  # it has no such protocol
        return False
    except (BufferError, ValueError):
        return True


def unreadable(name: str, value: object, reason: Exception) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__} that cannot be read ({reason}); expected an array")


def _borrow_from_gpu(name: str, value: Any, ordinal: int | None) -> Any:
    if reason := obstacle():
        raise TypeError(f"{name} is a {type(value).__name__} in device memory, which convgrad cannot use: {reason}")
    from convgrad._gpu import foreign

    try:
        return foreign.borrow(value, ordinal)
    except (BufferError, RuntimeError, TypeError) as error:
        raise unreadable(name, value, error) from error


def _is_sharded_over_the_host(value: Any) -> bool:
    """DLPack has no name for several devices. JAX's __array__ joins the shards, but would also fetch a GPU's."""
    devices = value.devices() if hasattr(value, "devices") else ()
    return hasattr(value, "__array__") and all(getattr(device, "platform", None) == "cpu" for device in devices)


def _view_of(name: str, value: Any) -> Array:
    borrowed: Array | None = borrow(name, value)
    if borrowed is not None:
        return borrowed
    if is_lazy(value):
        raise _unwritable(name, value)
    try:
        view: Array = np.array(value, copy=False, subok=True)
    except (RuntimeError, TypeError, ValueError) as error:
        raise _unwritable(name, value) from error
    return view


def _writes_to_a_file(array: Any) -> bool:
    """Each mapping of a file has its own address, yet all see a write."""
    while array is not None and not isinstance(array, np.memmap):
        array = getattr(array, "base", None)
    return array is not None and array.mode in ("r+", "w+")


def _unwritable(name: str, value: object) -> TypeError:
    return TypeError(
        f"{name} is of type {type(value).__name__}, which would not see the write; "
        "expected an array that can be written in place"
    )
