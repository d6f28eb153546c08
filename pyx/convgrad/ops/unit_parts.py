"""What a caller hands to the fused unit and to `normalize`: norms, and a projection shortcut."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from convgrad.ops._arrays import FLOAT32, FLOAT64, is_float
from convgrad.ops._devices import move_to_gpu
from convgrad.ops._options import read_choice, read_int
from convgrad.ops._types import Ints, Padding


@dataclass(eq=False)
class BatchNorm:
    """The arrays of one batch normalisation, each with one value per output channel.

    They are held as given, never copied. Training updates `mean` and `var` in place, so those two must then be
    writable, float32 or float64, and share memory with no other argument.

    Attributes
    ----------
    scale, bias : array
        The learned parameters.
    mean, var : array
        The running statistics.
    """

    __module__ = "convgrad"  # pickles must outlive a move of this file

    scale: Any
    bias: Any
    mean: Any
    var: Any

    @classmethod
    def identity(cls, channels: int, dtype: DTypeLike = np.float32, device: str = "cpu") -> Self:
        """A new batch norm with scale 1, bias 0, mean 0 and variance 1, on the ``"cpu"`` or on ``"cuda"``.

        With a 16-bit `dtype` the running statistics are float32, so that training can update them.
        """
        count = read_int("channels", channels)
        if count < 1:
            raise ValueError(f"channels is {count}; expected at least 1")
        if isinstance(dtype, str):
            import ml_dtypes  # noqa: F401  # it teaches NumPy the name "bfloat16"
        if not is_float(np.dtype(dtype)):
            raise TypeError(f"dtype is {np.dtype(dtype)}; expected float32, float64, float16 or bfloat16")
        place = (np.asarray, move_to_gpu)[read_choice("device", device, {"cpu": 0, "cuda": 1})]
        running = FLOAT64 if np.dtype(dtype) == FLOAT64 else FLOAT32
        arrays = np.ones(count, dtype), np.zeros(count, dtype), np.zeros(count, running), np.ones(count, running)
        return cls(*map(place, arrays))


@dataclass(eq=False)
class GroupNorm:
    """A group normalisation, for `normalize`: each image has its own statistics for each group of adjacent channels.

    Attributes
    ----------
    scale, bias : array or None
        One value per channel, held as given. None stands for ones, and for zeros.
    groups : int
        A divisor of the number of channels. That number itself gives instance normalisation.
    """

    __module__ = "convgrad"

    scale: Any
    bias: Any
    groups: int


@dataclass(eq=False)
class Shortcut:
    """A projection shortcut: the fused unit adds ``BN(conv(z, w))``, under these statistics and this geometry.

    Attributes
    ----------
    w : array
        ``[C_out, C_z / groups, *kernel]``.
    bn : BatchNorm
    stride, padding, dilation, groups
        As for `conv`.
    """

    __module__ = "convgrad"

    w: Any
    bn: BatchNorm
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
