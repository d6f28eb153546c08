"""The array that GPU calls return, and that every device operand is wrapped in."""

import operator
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray
from pycuda import driver as cuda
from pycuda.gpuarray import GPUArray

from convgrad import _gpu
from convgrad._core.dlpack import CUDA, export_capsule
from convgrad._core.order import dense_steps, order_of
from convgrad._gpu.form import Form, dense_form, transposed_form
from convgrad._gpu.mask import unpack_mask
from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.calls import PlanExecution
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.graphs import graph_captured_on
from convgrad._gpu.runtime.memory import Memory
from convgrad._gpu.runtime.streams import LEGACY, Stream, current_stream
from convgrad._gpu.runtime.views import DType, Ints, View
from convgrad._gpu.slices import fill_with_zeros
from convgrad._gpu.transpose import copy

_NO_SYNCHRONISATION = -1  # as a DLPack consumer's stream
_FLOAT64, _BOOL = np.dtype(np.float64), np.dtype(np.bool_)


class DeviceArray(GPUArray):  # type: ignore[misc]
    """A PyCUDA array in a GPU's primary context. The methods here work on any thread, and with any strides."""

    _is_device_array = True
    _device: Device
    base: Memory
    flags: Form = None  # type: ignore[assignment]  # hides PyCUDA's property from the attribute

    @classmethod
    def _over(cls, form: Form, memory: Memory, address: int) -> Self:
        array: Self = object.__new__(cls)
        array.__dict__ = form.attributes.copy()
        array.base, array.gpudata = memory, address
        return array

    @classmethod
    def _new(
        cls, device: Device, shape: Ints, dtype: DType, order: Ints | None = None, stream: Stream | None = None
    ) -> Self:
        (form, size), stream = dense_form(device, shape, dtype, order), stream or current_stream()
        if size == 0:
            return cls._over(form, Memory(stream), 0)
        memory = device.pool.allocate(size, stream)
        return cls._over(form, memory, memory.address)

    def _addressable(self) -> Self:
        """Itself if it is aligned and in native byte order, else a copy that is, made byte by byte."""
        if self.flags.is_addressable:
            return self
        target = self._new(self._device, self.shape, self.dtype.newbyteorder("="))
        call = PlanExecution("bytes", [self], [target])
        if call.launches:
            parts = 2 if self.dtype.kind == "c" else 1
            part_bytes, byte = self.itemsize // parts, np.dtype(np.uint8)
            shape = (*self.shape, parts, part_bytes)
            first, step = (0, 1) if self.dtype.isnative else (part_bytes - 1, -1)
            source = self._view()._replace(dtype=byte).viewed(shape, (*self.strides, part_bytes, step), first)
            copy(call.launches, source, target._view()._replace(dtype=byte).viewed(shape, dense_steps(shape)))
        call.run()
        return target

    def _view(self) -> View:
        return self.flags.view._replace(owner=id(self), address=self.gpudata)

    def _with_view(self, view: View) -> Self:
        return self._over(self.flags.of_view(view, view.address), self.base, view.address)

    def _new_like_me(self, dtype: Any = None, order: str = "C") -> Self:
        """What PyCUDA's arithmetic writes into, on the default stream."""
        return self._new(self._device, self.shape, np.dtype(dtype or self.dtype), self._view().order, LEGACY)

    def _beside(self, shape: Ints, dtype: DType, order: Ints | None, zeroed: bool) -> Self:
        array = self._new(self._device, shape, dtype, order)
        if zeroed:
            call = PlanExecution("zeros", [], [array])
            if call.launches:
                fill_with_zeros(call.launches, array._view())
            call.run()
        return array

    def _number_beside(self, value: float) -> Self:
        """Written by the stream, as a copy from the host would wait for it."""
        stream = current_stream()
        array = self._new(self._device, (), _FLOAT64, None, stream)
        with self._device:
            array._use_on(stream, writes=True)
            for half, word in enumerate(struct.unpack("2I", struct.pack("d", value))):
                driver.set_word(array.gpudata + 4 * half, word, stream)
        return array

    def _unpacked(self, rows: int, count: int) -> Self:
        """The first `count` bits of each of this mask's `rows`."""
        flags = self._new(self._device, (rows, count), _BOOL)
        call = PlanExecution("unpack", [self], [flags])
        if call.launches:
            unpack_mask(call.launches, self._view(), flags._view())
        call.run()
        return flags

    def _copied(self, order: Ints | None) -> Self:
        target = self._new(self._device, self.shape, self.dtype, order)
        call = PlanExecution("copy", [self], [target])
        if call.launches:
            copy(call.launches, self._view(), target._view())
        call.run()
        return target

    def copy(self) -> Self:
        """A dense copy in the same memory order."""
        return self._copied(order_of(self.shape, self.strides))

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """A view with the axes in this order, by default reversed."""
        order = tuple(range(self.ndim)[::-1] if axes is None else axes)
        return self._over(transposed_form(self.flags, order), self.base, self.gpudata)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """A view where the strides allow one, else a copy."""
        if order != "C":
            with self._device:
                return super().reshape(*shape, order=order)
        if len(shape) == 1 and type(shape[0]) in (list, tuple) and tuple(shape[0]) == self.shape:
            return self._over(self.flags, self.base, self.gpudata)
        lengths = np.broadcast_to(False, self.shape).reshape(*shape).shape
        view = self._view().reshaped(lengths)
        return self._copied(None).reshape(lengths) if view is None else self._with_view(view)

    def __getitem__(self, index: Any) -> Self:
        """A view, for any basic index."""
        entries = index if isinstance(index, tuple) else (index,)
        basic = [e if e is None or e is ... or isinstance(e, slice) else operator.index(e) for e in entries]
        part = self._outline()[(*basic, *([] if ... in basic else [...]))]
        steps = [stride // self.itemsize for stride in part.strides]
        address = part.__array_interface__["data"][0] if part.size else 0
        return self._with_view(View(0, address, self.dtype).viewed(part.shape, steps))

    def _outline(self) -> NDArray[Any]:
        """An ndarray at the same addresses, for NumPy's index arithmetic. Reading an element would crash."""
        if self.size == 0:
            return np.empty(self.shape, f"V{self.itemsize}")
        interface = super().__cuda_array_interface__ | {"typestr": f"|V{self.itemsize}"}
        return np.asarray(type("Outline", (), {"__array_interface__": interface})())

    def get(
        self, ary: Any = None, pagelocked: bool = False, async_: bool = False, stream: Any = None, **kwargs: Any
    ) -> Any:
        """Waits for the values, and returns them as an ndarray in the same memory order."""
        if ary is not None or pagelocked or async_ or kwargs:
            with self._device:
                self._use_on(_stream_of_copy(async_, stream))
                return super().get(ary, pagelocked, async_, stream, **kwargs)
        order = order_of(self.shape, self.strides)
        dense = self if self.flags.is_dense(order) else self.copy()
        host = np.empty([self.shape[axis] for axis in order], self.dtype)
        with self._device:
            if self.size:
                dense._use_on(LEGACY)
                cuda.memcpy_dtoh(host.reshape(-1).view(np.uint8), dense.gpudata)
            self._device.release_finished()
        return host.transpose(np.argsort(order))

    def set(self, ary: Any, async_: bool = False, stream: Any = None, **kwargs: Any) -> None:
        """Copies values in, after all work that uses the old ones. Without `async_`, they are there on return."""
        with self._overwritten_by(ary, async_, stream):
            super().set(ary, async_, stream, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._overwritten_by(value):
            super().__setitem__(index, value)

    @contextmanager
    def _overwritten_by(self, source: Any, async_: bool = False, stream: Any = None) -> Iterator[None]:
        copying = _stream_of_copy(async_, stream)
        with self._device:
            if isinstance(source, DeviceArray):
                source._use_on(copying)
            self._use_on(copying, writes=True)
            yield
            if not async_:
                driver.finish_stream(copying)  # the driver may return before the last of a copy has arrived

    def _use_on(self, stream: Stream, writes: bool = False) -> None:
        with self._device.lock:
            self.base.use_on(stream, writes, graph_captured_on(stream))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the array is in GPU memory; call its get() to copy it to the host")

    def __reduce__(self) -> tuple[Any, ...]:
        return _gpu.unpickle_array, (self.get(),)

    def __deepcopy__(self, _memo: object) -> Self:
        return self.copy()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.base.is_lent = True
        with self._device, self._device.lock:
            capture = graph_captured_on(current_stream()) or graph_captured_on(self.base.users[0])
            self.base.meet_graphs(True, capture)
        data = self.gpudata, not self.flags.writeable
        return {**super().__cuda_array_interface__, "data": data, "stream": int(self.base.users[0])}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("the array is in GPU memory; call its get() to copy it to the host")
        array = self.copy() if copy else self
        memory, consumer = array.base, stream or LEGACY
        memory.is_lent |= memory.users != (consumer,)
        if consumer != _NO_SYNCHRONISATION:
            with self._device, self._device.lock:
                memory.meet_graphs(True, graph_captured_on(consumer))
                for user in memory.users:
                    driver.order_streams(user, consumer)
        return export_capsule(array, max_version is not None and max_version[0] >= 1, not array.flags.writeable)


def _stream_of_copy(async_: bool, stream: Any) -> Stream:
    """Where PyCUDA copies, given these arguments."""
    return Stream.of(stream.handle, stream) if async_ and stream is not None else LEGACY


def upload(host: NDArray[Any]) -> DeviceArray:
    """A dense copy in the same memory order."""
    order = order_of(host.shape, host.strides)
    array = DeviceArray._new(open_device(), host.shape, host.dtype, order, LEGACY)
    if host.size:
        with array._device:
            cuda.memcpy_htod(array.gpudata, np.ascontiguousarray(host.transpose(order)).reshape(-1).view(np.uint8))
    return array
