"""All of a device array but its address. Arrays that are alike share one, so they are quick to make and to match."""

import functools
import math
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_tuple
from pycuda.gpuarray import GPUArray

from convgrad._core.order import dense_steps
from convgrad._gpu.runtime.device import Device
from convgrad._gpu.runtime.views import WIDEST_PACK, DType, Ints, View

_KEPT = 4096


class Form:
    """It serves as the array's `flags`: PyCUDA's three, and two more of NumPy's."""

    def __init__(
        self, device: Device, shape: Ints, dtype: DType, strides: Ints | None, misalignment: int, writeable: bool
    ) -> None:
        with device:
            model = GPUArray(shape, dtype, gpudata=0, strides=strides)
        self.attributes = vars(model) | {"_device": device, "flags": self}
        self.device, self.misalignment, self.writeable = device, misalignment, writeable
        self.view = View(0, 0, dtype).viewed(model.shape, [stride // dtype.itemsize for stride in model.strides])
        self.c_contiguous = self.is_dense(range(len(shape)))
        self.f_contiguous = self.is_dense(range(len(shape))[::-1])
        self.forc = self.c_contiguous or self.f_contiguous
        whole = all(n < 2 or stride % dtype.itemsize == 0 for n, stride in zip(shape, model.strides, strict=True))
        self.aligned = model.size == 0 or (whole and misalignment % min(dtype.alignment, 8) == 0)
        self.is_addressable = self.aligned and dtype.isnative

    def is_dense(self, order: Sequence[int]) -> bool:
        view = self.view
        return view.size == 0 or view == view.viewed(view.shape, dense_steps(view.shape, order))

    def of_view(self, view: View, address: int) -> "Form":
        # PyCUDA takes an array for contiguous only if its axes of length 1 have the strides that go with that.
        strides = [
            (step if length > 1 else dense) * view.dtype.itemsize
            for length, step, dense in zip(view.shape, view.steps, dense_steps(view.shape), strict=True)
        ]
        return form_of(self.device, view.shape, view.dtype, tuple(strides), address % WIDEST_PACK, self.writeable)


form_of = functools.lru_cache(maxsize=_KEPT)(Form)


@functools.lru_cache(maxsize=_KEPT)
def dense_form(device: Device, shape: Ints, dtype: DType, order: Ints | None) -> tuple[Form, int]:
    """With its size in bytes."""
    strides = [step * dtype.itemsize for step in dense_steps([length or 1 for length in shape], order)]
    return form_of(device, shape, dtype, tuple(strides), 0, True), math.prod(shape) * dtype.itemsize


@functools.lru_cache(maxsize=_KEPT)
def transposed_form(form: Form, axes: Ints) -> Form:
    rank = len(form.view.shape)
    order = normalize_axis_tuple(axes, rank)
    if len(order) != rank:
        raise ValueError(f"axes is {axes}; expected each of the {rank} axes once")
    return form.of_view(form.view.transposed(order), form.misalignment)
