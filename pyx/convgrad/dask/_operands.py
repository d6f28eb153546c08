"""Makes an operand a Dask array. Its values are read by `convgrad.asarray`, now or chunk by chunk."""

import math
import mmap
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from numpy.typing import NDArray

import convgrad


def read(name: str, value: Any) -> da.Array:
    if da.array_expr_enabled():
        raise RuntimeError(
            "Dask's array.query-planning is on, and convgrad.dask cannot build its expressions; "
            "expected that setting to be False when dask.array is first imported"
        )
    array = _as_dask_array(name, value)
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name} has shape {array.shape}; expected known chunk sizes: call compute_chunk_sizes()")
    return array


def _as_dask_array(name: str, value: Any) -> da.Array:
    if dask.is_dask_collection(value):
        return da.asarray(value)
    if _is_store(value):
        store = _Store(name, value)
        chunks = da.from_array(store, name=False).chunks  # which follow Dask's settings, and so belong in the name
        return da.from_array(store, chunks, name=f"array-{tokenize(value, chunks, store.dtype)}")
    array = convgrad.asarray(value, name)
    if _is_mapped(array):
        return da.from_array(_Store(name, array), name=False)  # to hash the file would be to read it all
    # Dask copies the array, so that it may change afterwards. What is broadcast need not be expanded for that.
    stored = array[*[slice(None if stride else 1) for stride in array.strides], ...]
    return da.broadcast_to(da.from_array(stored), array.shape)


def _is_store(value: Any) -> bool:
    """Such as Zarr's, HDF5's and NiBabel's arrays, which are read by slices. One in memory has `copy`, or DLPack."""
    is_sliced = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "__getitem__")
    return is_sliced and not hasattr(value, "copy") and not hasattr(value, "__dlpack__")


def _is_mapped(owner: Any) -> bool:
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner is not None


class _Store:
    """Shows Dask an array that it cannot copy whole, with the type that is read: a scaled file's is not its own."""

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source = name, source
        self.shape, self.ndim = tuple(source.shape), len(source.shape)
        self.chunks, self.shards = getattr(source, "chunks", None), getattr(source, "shards", None)
        self.dtype = self[(slice(0, 0),) * self.ndim].dtype

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return convgrad.asarray(self._source[index], self._name)
