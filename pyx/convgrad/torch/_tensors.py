"""What every operator does with its tensors: checks them, casts them, allocates beside them and lends them out."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import convgrad

Ints = Sequence[int]

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_NUMPY_CODES = {torch.float16: "=f2", torch.float32: "=f4", torch.float64: "=f8", torch.uint8: "|u1"}


def expect_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is of type {type(value).__name__}; expected a Tensor")
        if value.layout != torch.strided:
            raise TypeError(f"{name} has layout {value.layout}; expected a dense tensor")
    if len({value.device for value in arguments.values()}) > 1:
        places = ", ".join(f"{name} is on {value.device}" for name, value in arguments.items())
        raise TypeError(f"{places}; expected them on one device")


def operand_types(*tensors: Tensor) -> list[torch.dtype]:
    """The types in which one of PyTorch's own convolutions would take these operands, under autocast."""
    types, device = [tensor.dtype for tensor in tensors], "cuda" if tensors[0].is_cuda else "cpu"
    if tensors[0].is_meta or not torch.is_autocast_enabled(device):
        return types
    lower = torch.get_autocast_dtype(device)
    return [lower if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in types]


def in_common_type(*tensors: Tensor) -> list[Tensor]:
    """The operands under autocast, promoted as PyTorch's arithmetic would; integers alone become float64."""
    dtype, *others = operand_types(*tensors)
    for other in others:
        dtype = dtype if other == dtype else torch.promote_types(dtype, other)
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float64
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def sum_type(tensor: Tensor) -> torch.dtype:
    """Parameter gradients of 16-bit data come unrounded, and autograd casts them to the parameter's type."""
    return torch.promote_types(tensor.dtype, torch.float32)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the strides of ``[N, C, *size]`` rise from the channels through the axes, as PyTorch judges it."""
    shape, strides = tensor.shape, tensor.stride()
    least = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if least == 0 or strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return bool(strides[0] >= least > strides[1])


def dense_strides(shape: Ints, channels_last: bool = False) -> tuple[int, ...]:
    if not channels_last:
        return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    batch, *size, channel = dense_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *size


def new_tensor(beside: Tensor, shape: Ints, dtype: torch.dtype | None = None) -> Tensor:
    """``beside.new_empty``, which a subclass may have replaced."""
    return torch.empty(shape, dtype=dtype or beside.dtype, device=beside.device)


def new_image(beside: Tensor, shape: Ints, channels_last: bool) -> Tensor:
    """An empty ``[N, C, *size]``, with its channels first or last in memory."""
    if not channels_last:
        return new_tensor(beside, shape)
    order = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, order, dtype=beside.dtype, device=beside.device)


class _ArrayInterface:
    """Shows NumPy a CPU tensor. DLPack is slower, and ``numpy()`` stops it from ever being resized."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, code: str) -> None:
        self.tensor, itemsize = tensor.detach(), tensor.itemsize
        self.__array_interface__ = {
            "version": 3,
            "typestr": code,
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple([step * itemsize for step in tensor.stride()]),
        }


def lend(tensor: Tensor | None) -> Any:
    """The same memory, in a form that convgrad takes."""
    if tensor is None:
        return None
    code = _NUMPY_CODES.get(tensor.dtype)
    if code and tensor.is_cpu and tensor.numel() and not tensor.is_neg():
        return np.asarray(_ArrayInterface(tensor, code))
    return tensor.detach()


def lend_gradients(gradients: Mapping[str, Tensor | None]) -> dict[str, Any]:
    """The `wrt` and `out` by which a function of convgrad fills those that are not None."""
    wanted = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    return {"wrt": tuple(wanted), "out": tuple(map(lend, wanted.values()))}


def where_torch_runs(tensor: Tensor) -> AbstractContextManager[None]:
    """On PyTorch's current stream and in its memory, or on as many threads as it has.

    Every call that is given a lent tensor belongs inside: even to borrow one is work on a stream.
    """
    if tensor.is_cuda:
        device = tensor.device
        return convgrad.cuda.stream(
            torch.cuda.current_stream(device),
            allocator=lambda size: torch.empty(size, dtype=torch.uint8, device=device),
        )
    return convgrad.threads(torch.get_num_threads())
