"""The array that GPU calls return, and that every device operand is wrapped in."""

import math
import operator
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
from convgrad._gpu.runtime import driver
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.launches import Launches
from convgrad._gpu.runtime.views import DType, View
from convgrad._gpu.slices import fill_with_zeros
from convgrad._gpu.transpose import copy

_NO_SYNCHRONISATION = -1  # as a DLPack consumer's stream


class DeviceArray(GPUArray):  # type: ignore[misc]
    """A PyCUDA array in a GPU's primary context. The methods here work on any thread, and with any strides."""

    _is_device_array = True
    _device: Device
    _is_foreign = False  # another library owns the memory, and does not know when convgrad is done with it
    _is_read_only = False

    @classmethod
    def _over(cls, device: Device, owner: object, address: int, dtype: DType, shape: Any, strides: Any) -> Self:
        with device:
            array = cls(shape, dtype, base=owner, gpudata=address, strides=strides)
        array._device = device
        return array

    @classmethod
    def _new(cls, device: Device, shape: Sequence[int], dtype: DType, order: Any = None, zeroed: bool = False) -> Self:
        size = math.prod(shape) * dtype.itemsize
        with device:
            block = device.pool.allocate(size) if size else None
        strides = [step * dtype.itemsize for step in dense_steps([length or 1 for length in shape], order)]
        array = cls._over(device, block, block.address if block else 0, dtype, shape, strides)
        if zeroed:
            with launching([], [array]) as launches:
                fill_with_zeros(launches, array._view())
        return array

    @property
    def flags(self) -> "_Flags":
        return _Flags(self)

    def _addressable(self) -> Self:
        """Itself if it is aligned and in native byte order, else a copy that is, made byte by byte."""
        if self.dtype.isnative and self.flags.aligned:
            return self
        target = self._new(self._device, self.shape, self.dtype.newbyteorder("="))
        parts = 2 if self.dtype.kind == "c" else 1
        part_bytes, byte = self.itemsize // parts, np.dtype(np.uint8)
        shape = (*self.shape, parts, part_bytes)
        first, step = (0, 1) if self.dtype.isnative else (part_bytes - 1, -1)
        source = View(self.gpudata, byte, (), ()).viewed(shape, (*self.strides, part_bytes, step), first)
        with launching([self], [target]) as launches:
            copy(launches, source, View(target.gpudata, byte, (), ()).viewed(shape, dense_steps(shape)))
        return target

    def _view(self) -> View:
        steps = [stride // self.itemsize for stride in self.strides]
        return View(self.gpudata, self.dtype, (), ()).viewed(self.shape, steps)

    def _with_view(self, view: View) -> Self:
        # PyCUDA takes an array for contiguous only if its axes of length 1 have the strides that go with that.
        strides = [
            (step if length > 1 else dense) * view.dtype.itemsize
            for length, step, dense in zip(view.shape, view.steps, dense_steps(view.shape), strict=True)
        ]
        array = self._over(self._device, self.base, view.address, view.dtype, view.shape, strides)
        array._is_foreign, array._is_read_only = self._is_foreign, self._is_read_only
        return array

    def _new_like_me(self, dtype: Any = None, order: str = "C") -> Self:
        """What PyCUDA's arithmetic writes into."""
        return self._new(self._device, self.shape, np.dtype(dtype or self.dtype), self._view().order)

    def _beside(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None, zeroed: bool) -> Self:
        return self._new(self._device, shape, dtype, order, zeroed)

    def _uploaded(self, host: NDArray[Any]) -> "DeviceArray":
        return upload(host, self._device)

    def _copied(self, order: Sequence[int] | None) -> Self:
        target = self._new(self._device, self.shape, self.dtype, order)
        with launching([self], [target]) as launches:
            copy(launches, self._view(), target._view())
        return target

    def copy(self) -> Self:
        """A dense copy in the same memory order."""
        return self._copied(order_of(self.shape, self.strides))

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """A view with the axes in this order, by default reversed."""
        order = range(self.ndim)[::-1] if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes is {axes}; expected each of the {self.ndim} axes once")
        return self._with_view(self._view().transposed(order))

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """A view where the strides allow one, else a copy."""
        if order != "C":
            return super().reshape(*shape, order=order)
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
        return self._with_view(View(address, self.dtype, (), ()).viewed(part.shape, steps))

    def _outline(self) -> NDArray[Any]:
        """An ndarray at the same addresses, for NumPy's index arithmetic. Reading an element would crash."""
        if self.size == 0:
            return np.empty(self.shape, f"V{self.itemsize}")
        interface = self.__cuda_array_interface__ | {"typestr": f"|V{self.itemsize}"}
        return np.asarray(type("Outline", (), {"__array_interface__": interface})())

    def get(self, ary: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Waits for the values, and returns them as an ndarray in the same memory order."""
        if ary is not None or args or kwargs:
            with self._device:
                return super().get(ary, *args, **kwargs)
        order = order_of(self.shape, self.strides)
        view = self._view()
        dense = self if view == view.viewed(self.shape, dense_steps(self.shape, order)) else self.copy()
        host = np.empty([self.shape[axis] for axis in order], self.dtype)
        with self._device:
            if self.size:
                cuda.memcpy_dtoh(host.reshape(-1).view(np.uint8), dense.gpudata)
            self._device.release_finished()
        return host.transpose(np.argsort(order))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("the array is in GPU memory; call its get() to copy it to the host")

    def __reduce__(self) -> tuple[Any, ...]:
        return _gpu.unpickle_array, (self.get(),)

    def __deepcopy__(self, _memo: object) -> Self:
        return self.copy()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.gpudata, self._is_read_only
        return {**super().__cuda_array_interface__, "data": data, "stream": driver.DEFAULT_STREAM}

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
        if stream not in (None, 0, _NO_SYNCHRONISATION):
            with self._device:
                driver.order_streams(driver.DEFAULT_STREAM, stream)
        return export_capsule(array, max_version is not None and max_version[0] >= 1, array._is_read_only)


class _Flags:
    """PyCUDA's three flags, and two more of NumPy's."""

    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        self.writeable = not array._is_read_only

    def _is_dense(self, order: range) -> bool:
        view = self._array._view()
        return view.size == 0 or view == view.viewed(view.shape, dense_steps(view.shape, order))

    @property
    def c_contiguous(self) -> bool:
        return self._is_dense(range(self._array.ndim))

    @property
    def f_contiguous(self) -> bool:
        return self._is_dense(range(self._array.ndim)[::-1])

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def aligned(self) -> bool:
        array = self._array
        whole = all(n < 2 or stride % array.itemsize == 0 for n, stride in zip(array.shape, array.strides, strict=True))
        return bool(array.size == 0 or (whole and array.gpudata % min(array.dtype.alignment, 8) == 0))


def upload(host: NDArray[Any], device: Device | None = None) -> DeviceArray:
    """A dense copy in the same memory order."""
    order = order_of(host.shape, host.strides)
    array = DeviceArray._new(device or open_device(), host.shape, host.dtype, order)
    if host.size:
        with array._device:
            cuda.memcpy_htod(array.gpudata, np.ascontiguousarray(host.transpose(order)).reshape(-1).view(np.uint8))
    return array


@contextmanager
def launching(read: Sequence[Any], written: Sequence[Any]) -> Iterator[Launches]:
    """Runs what the body has queued. Of the entries, only device arrays count, and there is at least one."""
    arrays = [array for array in (*read, *written) if isinstance(array, DeviceArray)]
    device = arrays[0]._device
    if any(array._device is not device for array in arrays):
        raise TypeError(f"the arrays are on GPUs {sorted({a._device.ordinal for a in arrays})}; expected them on one")
    with device:
        device.release_finished()
        launches = Launches(device)
        yield launches
        try:
            launches.run()
        finally:
            if any(isinstance(array, DeviceArray) and array._is_foreign for array in written):
                driver.finish_stream(driver.DEFAULT_STREAM)
            elif foreign := [array for array in arrays if array._is_foreign]:
                device.hold(foreign)
