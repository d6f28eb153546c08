"""Stand-ins for other libraries' arrays."""

import ctypes
from types import SimpleNamespace

import numpy as np


class DLPackOnly:
    """Offers an array, on either device, through DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPackOnly(DLPackOnly):
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def _tensor_in(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")


class BFloat16DLPack(DLPackOnly):
    """NumPy cannot export bfloat16, so this exports uint16 and changes the tensor's type code."""

    BFLOAT_CODE = 4
    CODE_OFFSET = 20

    def __dlpack__(self, **options):
        capsule = self.array.view(np.uint16).__dlpack__()
        ctypes.c_uint8.from_address(_tensor_in(capsule) + self.CODE_OFFSET).value = self.BFLOAT_CODE
        return capsule

    def __array__(self, dtype=None, copy=None):
        return self.array.view(np.uint16)  # as Paddle's does


class RocmPinned(DLPackOnly):
    DEVICE = 11
    DEVICE_OFFSET = 8

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        ctypes.c_int32.from_address(_tensor_in(capsule) + self.DEVICE_OFFSET).value = self.DEVICE
        return capsule

    def __dlpack_device__(self):
        return self.DEVICE, 0


class ArrayMethodOnly:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Sharded(ArrayMethodOnly):
    """Like a JAX array that lies on several devices."""

    def __init__(self, array, platform="cpu"):
        self.array, self.platform = array, platform

    def devices(self):
        return [SimpleNamespace(platform=self.platform)] * 2

    def __dlpack__(self, **options):
        raise BufferError("it is sharded")

    __dlpack_device__ = __dlpack__


class Lazy(ArrayMethodOnly):
    """Like a Dask array, whose __array__ drops a mask."""

    def __dask_graph__(self):
        return {}

    def compute(self):
        return self.array

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.array)
