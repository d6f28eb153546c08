"""Takes another library's device array in place, after the work that produced it."""

import ctypes
from contextlib import nullcontext
from typing import Any

import numpy as np
from pycuda.gpuarray import GPUArray

from convgrad._core.dlpack import CUDA_DEVICES, open_capsule, request_capsule
from convgrad._gpu.array import DeviceArray
from convgrad._gpu.form import form_of
from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.memory import ForeignMemory
from convgrad._gpu.runtime.streams import current_stream
from convgrad._gpu.runtime.views import WIDEST_PACK, DType


def borrow(value: Any, ordinal: int | None) -> DeviceArray:
    """`ordinal` is the GPU that a DLPack producer names. Raises BufferError if the array cannot be used."""
    stream = current_stream()
    if ordinal is not None:
        device = open_device(ordinal)
        with device:  # the producer takes the stream for one of the current GPU
            capsule = request_capsule(value, stream=int(stream))
        owner, dtype, interface = open_capsule(capsule, CUDA_DEVICES)
        return _wrap(device, ForeignMemory(stream, owner, None), dtype, interface)
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    device, producer = _device_of(interface["data"][0]), interface.get("stream")
    with device:
        if producer is not None:
            driver.order_streams(producer, stream)
        elif not driver.is_capturing(stream):
            driver.finish_context()
    # The interface has no name for bfloat16.
    dtype = value.dtype if isinstance(value, GPUArray) else np.dtype(interface["typestr"])
    return _wrap(device, ForeignMemory(stream, value, producer), dtype, interface)


def _device_of(address: int) -> Device:
    if not address:
        return open_device()
    with open_device() if driver.current_ordinal() is None else nullcontext():
        ordinal, context = driver.owner_of(address)
    device = open_device(ordinal)
    if context not in (None, device.context.value):
        raise BufferError("it is not in its GPU's primary context; use pycuda.autoprimaryctx, not pycuda.autoinit")
    return device


def _signed(stride: int) -> int:
    """In bytes, modulo 2^64 as in an address. CuPy's DLPack divides a negative stride as if it had no sign."""
    return ctypes.c_int64(stride).value


def _wrap(device: Device, memory: ForeignMemory, dtype: DType, interface: dict[str, Any]) -> DeviceArray:
    (address, read_only), strides = interface["data"], interface.get("strides")
    shape, strides, address = tuple(interface["shape"]), strides and tuple(map(_signed, strides)), address or 0
    return DeviceArray._over(
        form_of(device, shape, dtype, strides, address % WIDEST_PACK, not read_only), memory, address
    )
