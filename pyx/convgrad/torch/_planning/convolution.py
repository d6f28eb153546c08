"""A convolution as PyTorch's operators state it, read into convgrad's terms."""

from typing import NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad.torch._ops.conv import Options
from convgrad.torch._planning.cache import Ints, Left, expect_floats
from convgrad.torch._private import gives_channels_last


class Layer(NamedTuple):
    """`x` and `y` are the shapes of a plain convolution's input and output; a transposed one goes from y to x."""

    x: Ints
    w: Ints
    y: Ints
    dtype: torch.dtype
    options: Options


def per_axis(option: int | Ints, axes: int) -> tuple[int, ...]:
    """PyTorch takes one number for every axis."""
    lengths = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    return lengths * axes if len(lengths) == 1 else lengths


def read_layer(
    image: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    algorithm: str,
    backward: bool = False,
) -> Layer:
    """From the arguments of ``aten::convolution``."""
    expect_floats(image, w, bias)
    axes = w.ndim - 2
    if image.ndim != w.ndim or not 1 <= axes <= 3:
        raise Left("it is not a batch with 1 to 3 spatial axes")
    stride, padding, dilation, extra = (per_axis(each, axes) for each in (stride, padding, dilation, output_padding))
    if not all(0 <= cells < step for cells, step in zip(extra, stride, strict=True)) or (any(extra) and not transposed):
        raise Left("its output padding is not below its stride")
    last = gives_channels_last(backward, image, w, bias, stride, padding, dilation, transposed, extra, groups)
    options = Options(
        stride, tuple([cells for cells in padding for _side in (0, 1)]), dilation, groups, algorithm, last
    )
    batch, _, *size = image.shape
    if not transposed:
        window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
        return Layer(image.shape, w.shape, (batch, w.shape[0], *window.output_size(size)), w.dtype, options)
    for axis in range(axes):
        span = (w.shape[2 + axis] - 1) * dilation[axis] + 1
        size[axis] = (size[axis] - 1) * stride[axis] + span - 2 * padding[axis] + extra[axis]
    if min(size) < 1:
        raise Left("its result is empty")
    return Layer((batch, w.shape[1] * groups, *size), w.shape, image.shape, w.dtype, options)
