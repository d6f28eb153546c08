"""Makes PyTorch's CPU tensors stand in for CUDA ones, so that the adapter's CUDA path runs on the emulator.

Every tensor says that it is on the GPU, and its memory is registered with the emulator when it is lent. PyTorch's own
operators still run at once on the host, so outside a capture the stream is finished after each of convgrad's calls.
"""

import ctypes
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import torch

import convgrad
from convgrad._core.dlpack import CUDA
from convgrad._gpu.array import DeviceArray
from convgrad._gpu.form import form_of
from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.device import open_device
from convgrad._gpu.runtime.memory import ForeignMemory
from convgrad._gpu.runtime.streams import LEGACY, Stream
from convgrad.torch._ops import operator
from support.graphs import Graph, call_driver, new_stream


class SideStream:
    def __init__(self):
        self._stream = new_stream()
        self.handle = self.cuda_stream = self._stream.handle


class DefaultStream:
    handle = cuda_stream = 0


class CUDAGraph(Graph):
    def replay(self):
        self.launch(self.stream)
        driver.finish_stream(self.stream.handle)


class StandIn:
    """The part of ``torch.cuda`` that the adapter and its tests use."""

    def __init__(self):
        self.current = DefaultStream()
        self.storages = {}  # by their address. Keeping them stands for an allocator that is ordered by the stream.

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    @contextmanager
    def graph(self, graph):
        graph.stream = SideStream()
        with self.stream(graph.stream), graph.captured_on(graph.stream):
            yield

    def device_array(self, tensor):
        """It keeps the tensor alive, as a real capsule does."""
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self.storages:
            self.storages[storage.data_ptr()] = storage
            start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            call_driver("cuMemHostRegister_v2", start, size, 0)
        name = str(tensor.dtype).removeprefix("torch.")
        dtype, address = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name), tensor.data_ptr()
        strides = tuple(step * dtype.itemsize for step in tensor.stride())
        form = form_of(open_device(), tuple(tensor.shape), dtype, strides, address % 16, True)
        return DeviceArray._over(form, ForeignMemory(Stream.of(self.current.handle, None), tensor, None), address)

    def capsule(self, tensor, *, stream, **options):
        # PyTorch would make the other stream wait for the current one, and so draw it into a capture.
        assert stream == (self.current.handle or LEGACY), "a tensor is borrowed for another stream than PyTorch's"
        assert not tensor.requires_grad
        return self.device_array(tensor).__dlpack__(stream=stream, **options)


@contextmanager
def tensors_on_the_emulator():
    """The emulator's context must be current."""
    cuda, launching_on = StandIn(), convgrad.cuda.stream

    @contextmanager
    def launching_and_finishing(stream, **options):
        with launching_on(stream, **options):
            yield
        if not driver.is_capturing(stream.handle or LEGACY):
            driver.finish_stream(stream.handle)

    members = {
        "is_cuda": True,
        "is_cpu": False,
        "cuda": lambda tensor, _device=None: tensor,
        "__dlpack_device__": lambda _: (CUDA, 0),
        "__dlpack__": lambda tensor, **options: cuda.capsule(tensor, **options),
        "__cuda_array_interface__": property(lambda tensor: cuda.device_array(tensor).__cuda_array_interface__),
    }
    functions = {"current_stream": lambda _=None: cuda.current, "stream": cuda.stream, "graph": cuda.graph}
    with pytest.MonkeyPatch.context() as patch:
        for name, member in members.items():
            patch.setattr(torch.Tensor, name, member)
        for name, member in (functions | {"Stream": SideStream, "CUDAGraph": CUDAGraph}).items():
            patch.setattr(torch.cuda, name, member)
        patch.setattr(convgrad.cuda, "stream", launching_and_finishing)
        patch.setattr(operator, "_plans", {})  # a stand-in has the signature of a CPU tensor, but needs another plan
        try:
            yield
        finally:
            convgrad.cuda.empty_cache()
            for address in cuda.storages:
                call_driver("cuMemHostUnregister", ctypes.c_void_p(address))
