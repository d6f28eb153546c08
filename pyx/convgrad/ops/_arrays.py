"""Reads array arguments: whatever the user holds becomes an array that the kernels can address.

That is an exact ndarray for host memory, and a DeviceArray for a GPU's. The annotations call both an Array.
"""

from typing import Any

import numpy as np

from convgrad import _gpu
from convgrad._core.dlpack import CUDA_DEVICES, HOST_DEVICES, import_capsule, request_capsule
from convgrad.ops._types import Array, DType

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_NUMPY_FLOATS = frozenset({FLOAT32, FLOAT64, np.dtype(np.float16)})
_FLOAT_NAMES = "float32, float64, float16 or bfloat16"


def is_float(dtype: DType) -> bool:
    """Whether the kernels compute in this type. bfloat16 goes by its name: ml_dtypes can take a second to import."""
    return dtype in _NUMPY_FLOATS or (dtype.type.__name__ == "bfloat16" and dtype.isnative)


def is_on_gpu(array: Array) -> bool:
    return type(array) is not np.ndarray


def read_array(name: str, value: Any) -> Array:
    """`value` as an array of its own type, in its own memory if it has any."""
    if type(value) is np.ndarray:
        return value
    borrowed = _borrow(name, value)
    if borrowed is not None:
        return borrowed._addressable() if is_on_gpu(borrowed) else borrowed  # type: ignore[no-any-return]
    try:
        array = np.asarray(memoryview(value) if type(value) is bytes else value)
    except ValueError as error:
        raise ValueError(f"{name} is a {type(value).__name__} with no regular shape; expected an array") from error
    except (RuntimeError, TypeError) as error:
        raise _unreadable(name, value, error) from error
    if array.ndim == 0 and not _is_numeric(array.dtype):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected an array of numbers")
    return array


def read_writable(name: str, value: Any) -> Array:
    """An array through which `value` itself is written."""
    array = value if type(value) is np.ndarray else _borrow(name, value)
    if array is None:
        try:
            array = np.asarray(value, copy=False)
        except (RuntimeError, TypeError, ValueError) as error:
            raise TypeError(
                f"{name} is of type {type(value).__name__}; expected an array that can be written in place"
            ) from error
    if not array.flags.writeable or (not isinstance(value, np.ndarray) and _is_immutable(value)):
        raise ValueError(f"{name} is read-only; expected a writable array")
    if not is_float(array.dtype):
        _expect_numeric(name, array)
        if not array.dtype.isnative:
            raise ValueError(f"{name} is byte-swapped ({array.dtype.str}); expected native byte order")
    if not _is_aligned(array):
        raise ValueError(f"{name} is misaligned; expected an address and strides that are multiples of its item size")
    return array


def common_type(**operands: Array | None) -> DType:
    """The type that these operands are promoted to."""
    shared = None
    for array in operands.values():
        if array is not None:
            if shared is not None and array.dtype is not shared:
                break
            shared = array.dtype
    else:
        if shared is not None and is_float(shared):
            return shared
    return _promote({name: array for name, array in operands.items() if array is not None})


def convert(array: Array, dtype: DType) -> Array:
    """`array` itself if it has this type and is aligned, else a copy that has and is."""
    if (array.dtype is dtype or array.dtype == dtype) and array.flags.aligned:
        return array
    return array.astype(dtype)


def read_parameter(name: str, value: Any) -> Array:
    """A bias, slope or batch-norm array: it keeps any of the four float types."""
    array = read_array(name, value)
    return convert(array, array.dtype if is_float(array.dtype) else _promote({name: array}))


def read_movable(name: str, value: Any) -> Array:
    """An array that is only moved, and so keeps any numeric type."""
    array = read_array(name, value)
    _expect_numeric(name, array)
    if array.dtype.isnative and _is_aligned(array):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def _borrow(name: str, value: Any) -> Any:
    """A view of an ndarray subclass, a DLPack producer or a device array; None for any other object."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(type(value), "_is_device_array"):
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
        raise _unreadable(name, value, error) from error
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
        raise _unreadable(name, value, error) from error


def _borrow_from_gpu(name: str, value: Any, ordinal: int | None) -> Any:
    if reason := _gpu.obstacle():
        raise TypeError(f"{name} is a {type(value).__name__} in device memory, which convgrad cannot use: {reason}")
    from convgrad._gpu.foreign import borrow

    try:
        array = borrow(value, ordinal)
    except (BufferError, RuntimeError, TypeError) as error:
        raise _unreadable(name, value, error) from error
    _expect_numeric(name, array)
    return array


def _is_immutable(value: Any) -> bool:
    """An unversioned capsule, such as JAX's, cannot say that it is read-only. The buffer protocol can."""
    try:
        return memoryview(value).readonly
    except TypeError:  # it has no such protocol
        return False
    except (BufferError, ValueError):
        return True


def _unreadable(name: str, value: object, reason: Exception) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__} that cannot be read ({reason}); expected an array")


def _is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def _expect_numeric(name: str, array: Array) -> None:
    if not _is_numeric(array.dtype):
        raise TypeError(f"{name} has type {array.dtype}; expected a numeric or bool type")


def _is_aligned(array: Array) -> bool:
    if array.dtype.alignment == array.itemsize:
        return array.flags.aligned
    # NumPy lets a complex array step by half an element, which strides in elements cannot express.
    whole = all(stride % array.itemsize == 0 or n < 2 for n, stride in zip(array.shape, array.strides, strict=True))
    return whole and array.flags.aligned


def _promote(arrays: dict[str, Array]) -> DType:
    dtypes = {name: array.dtype for name, array in arrays.items()}
    if any(map(is_on_gpu, arrays.values())):
        if len(shared := set(dtypes.values())) == 1 and is_float(dtype := shared.pop()):
            return dtype
        raise TypeError(f"{_types_named(dtypes)}; expected one type on the GPU: {_FLOAT_NAMES}")
    for name, dtype in dtypes.items():
        if not _is_numeric(dtype) or dtype.kind == "c":
            raise TypeError(f"{name} has type {dtype}; expected {_FLOAT_NAMES}, or integers")
    if all(dtype.kind in "biu" for dtype in dtypes.values()):
        return FLOAT64
    try:
        promoted = np.result_type(*(dtype.newbyteorder("=") for dtype in dtypes.values()))
    except TypeError:
        promoted = None
    if promoted is None or not is_float(promoted):
        raise TypeError(f"{_types_named(dtypes)}; expected types that np.result_type promotes to {_FLOAT_NAMES}")
    return np.dtype(promoted.type)


def _types_named(dtypes: dict[str, DType]) -> str:
    return ", ".join(f"{name} has type {dtype}" for name, dtype in dtypes.items())
