"""Reads array arguments: whatever the user holds becomes an array that the kernels can address.

That is an exact ndarray for host memory, and a DeviceArray for a GPU's. The annotations call both an Array.
"""

from collections import deque
from typing import Any

import numpy as np

from convgrad.ops._producers import borrow, is_immutable, is_lazy, own_memory, unreadable
from convgrad.ops._types import Array, ArrayInput, DType

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_NUMPY_FLOATS = frozenset({FLOAT32, FLOAT64, np.dtype(np.float16)})
_FLOAT_NAMES = "float32, float64, float16 or bfloat16"
_LISTS = (list, tuple, deque)
_NUMBERS = (int, float, complex, np.generic)


def is_float(dtype: DType) -> bool:
    """Whether the kernels compute in this type. bfloat16 goes by its name: ml_dtypes can take a second to import."""
    return dtype in _NUMPY_FLOATS or (dtype.type.__name__ == "bfloat16" and dtype.isnative)


def is_on_gpu(array: Array) -> bool:
    return type(array) is not np.ndarray


def asarray(value: ArrayInput, name: str = "value") -> Array:
    """Read a host operand as every function of convgrad does, for code that wraps convgrad.

    Unlike ``np.asarray``, this reads DLPack, bfloat16 included, and never drops a mask.

    Parameters
    ----------
    value : array
    name : str
        What error messages call it.

    Returns
    -------
    ndarray
        Of the operand's own type, and in its own memory if it has any.

    Raises
    ------
    TypeError
        If it is no array of numbers, or is on a GPU.
    ValueError
        If it has a masked element, or no regular shape.
    """
    array = read_array(name, value)
    if is_on_gpu(array):
        raise TypeError(f"{name} is a {type(value).__name__} in device memory; expected host memory")
    _expect_numeric(name, array)
    return array


def read_array(name: str, value: Any) -> Array:
    """`value` as an array of its own type, in its own memory if it has any."""
    if type(value) is np.ndarray:
        return value
    if getattr(type(value), "_is_device_array", False) and value.dtype in _NUMPY_FLOATS:
        return value._addressable()  # type: ignore[no-any-return]
    array = borrow(name, value)
    if array is None:
        array = _gather(name, value)
    elif not isinstance(array, np.ndarray):
        _expect_numeric(name, array)
        return array._addressable()  # type: ignore[no-any-return]
    return _unmasked(name, array)


def read_writable(name: str, value: Any) -> Array:
    """An array through which `value` itself is written."""
    array = value if type(value) is np.ndarray else _unmasked(name, own_memory(name, value))
    if not array.flags.writeable or (not isinstance(value, np.ndarray) and is_immutable(value)):
        raise ValueError(f"{name} is read-only; expected a writable array")
    if not is_float(array.dtype):
        _expect_numeric(name, array)
        if not array.dtype.isnative:
            raise ValueError(f"{name} is byte-swapped ({array.dtype.str}); expected native byte order")
    if not _is_aligned(array):
        raise ValueError(f"{name} is misaligned; expected an address and strides that are multiples of its item size")
    return array


def common_type(may_be_complex: bool = False, /, **operands: Array | None) -> DType:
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
    arrays = {name: array for name, array in operands.items() if array is not None}
    if may_be_complex and any(array.dtype.kind == "c" for array in arrays.values()):
        return _promote_to_complex(arrays)
    return _promote(arrays)


def convert(array: Array, dtype: DType) -> Array:
    """`array` itself if it has this type and is aligned, else a copy that has and is."""
    if (array.dtype is dtype or array.dtype == dtype) and array.flags.aligned:
        return array
    return _cast(array, dtype)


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
    return _cast(array, array.dtype.newbyteorder("="))


def _cast(array: Array, dtype: DType) -> Array:
    """A copy in which what is broadcast stays so."""
    if 0 not in array.strides or is_on_gpu(array):
        return array.astype(dtype)
    stored = array[tuple([slice(None if stride else 1) for stride in array.strides])]
    return np.broadcast_to(stored.astype(dtype), array.shape)


def _gather(name: str, value: Any) -> Array:
    """An ndarray, or one of its subclasses, of what lends no memory through DLPack."""
    if isinstance(value, _LISTS):
        try:
            value = _read_entries(f"an entry of {name}", value)
        except RecursionError:
            raise ValueError(f"{name} is a {type(value).__name__} that is nested too deep; expected an array") from None
    elif is_lazy(value):
        value = value.compute()  # its __array__ would drop the chunks' masks
    try:
        array = np.asanyarray(memoryview(value) if type(value) is bytes else value)
    except ValueError as error:
        raise ValueError(f"{name} is a {type(value).__name__} with no regular shape; expected an array") from error
    except (RuntimeError, TypeError) as error:
        raise unreadable(name, value, error) from error
    if array.ndim == 0 and not _is_numeric(array.dtype):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected an array of numbers")
    return array


def _read_entries(name: str, value: Any) -> Any:
    """Reads the arrays in a nested list, as NumPy would lose their masks and take Paddle's bfloat16 for uint16."""
    if not isinstance(value, _LISTS):
        return value if isinstance(value, _NUMBERS) else asarray(value, name)
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, value))):
        return value
    return [_read_entries(name, entry) for entry in value]


def _unmasked(name: str, array: Array) -> Array:
    """An exact ndarray in place of a subclass."""
    if type(array) is np.ndarray or not isinstance(array, np.ndarray):
        return array
    if _is_numeric(array.dtype) and np.ma.is_masked(array):
        raise ValueError(
            f"{name} has masked elements; expected none: choose their value with filled(), as in filled(0)"
        )
    return np.asarray(array)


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


def _promote_to_complex(arrays: dict[str, Array]) -> DType:
    dtypes = {name: array.dtype for name, array in arrays.items()}
    if any(map(is_on_gpu, arrays.values())):
        raise TypeError(f"{_types_named(dtypes)}; expected real types, as the GPU has no complex numbers")
    for name, array in arrays.items():
        _expect_numeric(name, array)
    promoted = np.result_type(*(dtype.newbyteorder("=") for dtype in dtypes.values()))
    if promoted not in (np.complex64, np.complex128):
        raise TypeError(f"{_types_named(dtypes)}; expected types that promote to complex64 or complex128")
    return promoted


def _types_named(dtypes: dict[str, DType]) -> str:
    return ", ".join(f"{name} has type {dtype}" for name, dtype in dtypes.items())
