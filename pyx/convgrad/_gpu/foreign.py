"""Takes another library's device array in place, after the work that produced it."""

from typing import Any

import numpy as np
from pycuda import driver as cuda
from pycuda.gpuarray import GPUArray

from convgrad._core.dlpack import CUDA_DEVICES, open_capsule, request_capsule
from convgrad._gpu.array import DeviceArray
from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.views import DType


def borrow(value: Any, ordinal: int | None) -> DeviceArray:
    """`ordinal` is the GPU that a DLPack producer names. Raises BufferError if the array cannot be used."""
    if ordinal is not None:
        owner, dtype, interface = open_capsule(request_capsule(value, stream=driver.DEFAULT_STREAM), CUDA_DEVICES)
        return _wrap(open_device(ordinal), owner, dtype, interface)
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    device = _device_of(interface["data"][0])
    with device:
        if interface.get("stream") is None:
            cuda.Context.synchronize()
        else:
            driver.order_streams(interface["stream"], driver.DEFAULT_STREAM)
    # The interface has no name for bfloat16.
    return _wrap(
        device, value, value.dtype if isinstance(value, GPUArray) else np.dtype(interface["typestr"]), interface
    )


def _device_of(address: int) -> Device:
    if not address:
        return open_device()
    with open_device():
        ordinal, context = driver.owner_of(address)
    device = open_device(ordinal)
    if context not in (None, device.context.handle):
        raise BufferError("it is not in its GPU's primary context; use pycuda.autoprimaryctx, not pycuda.autoinit")
    return device


def _wrap(device: Device, owner: object, dtype: DType, interface: dict[str, Any]) -> DeviceArray:
    address, read_only = interface["data"]
    array = DeviceArray._over(device, owner, address or 0, dtype, interface["shape"], interface.get("strides"))
    array._is_foreign, array._is_read_only = True, read_only
    return array
