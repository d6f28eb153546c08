"""What a call must be like for convgrad to give PyTorch's results. Each function raises `Unsupported` otherwise."""

import math

from torch import Tensor

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._tensors import FLOAT_TYPES, Ints, dense_strides


def expect_floats(*tensors: Tensor | None) -> None:
    """That those given are on the CPU, and have one float type, and elements."""
    given = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.dtype != given[0].dtype for tensor in given) or given[0].dtype not in FLOAT_TYPES:
        raise Unsupported(f"its type is {', '.join(sorted({str(tensor.dtype) for tensor in given}))}")
    if not all(tensor.numel() for tensor in given):
        raise Unsupported("an operand is empty")
    if not all(tensor.is_cpu for tensor in given):
        raise Unsupported("an operand is not on the CPU")


def expect_positive_eps(eps: float) -> None:
    """Without one, PyTorch's norms differ among themselves on equal values."""
    if not eps > 0:
        raise Unsupported("its eps is not positive")


def has_channels_last(shape: Ints, strides: Ints) -> bool:
    """For a dense tensor whose memory format is plain. PyTorch's norms give their results the same."""
    if not 2 <= len(shape) <= 5:
        raise Unsupported("it has not 0 to 3 spatial axes")
    if tuple(strides) == dense_strides(shape):
        return False
    if len(shape) < 4 or tuple(strides) != dense_strides(shape, True) or 1 in (shape[1], math.prod(shape[2:])):
        raise Unsupported("its strides are not plainly channels first or last")
    return True
