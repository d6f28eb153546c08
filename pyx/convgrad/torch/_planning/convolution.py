"""A convolution as PyTorch's operators state it, read into convgrad's terms."""

from typing import NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad._adapter.fallback import Unsupported
from convgrad.torch._ops.conv import ConvOptions, on_both_sides, per_axis
from convgrad.torch._planning.checks import expect_floats
from convgrad.torch._private import allows_fewer_digits, gives_channels_last
from convgrad.torch._tensors import Ints


class AtenOptions(NamedTuple):
    """The arguments of ``aten::convolution`` after its tensors, in their order there."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


class Convolution(NamedTuple):
    """A plain one goes from x to y, and a transposed one from y to x."""

    x_shape: Ints
    w_shape: Ints
    y_shape: Ints
    dtype: torch.dtype
    options: ConvOptions


def read_convolution(
    image: Tensor, w: Tensor, bias: Tensor | None, given: AtenOptions, algorithm: str, *, backward: bool = False
) -> Convolution:
    """Its options have the memory order that PyTorch would give to the result, or with `backward` to the gradients."""
    expect_floats(image, w, bias)
    axes = w.ndim - 2
    if image.ndim != w.ndim or not 1 <= axes <= 3:
        raise Unsupported("it is not a batch with 1 to 3 spatial axes")
    stride, padding, dilation = (per_axis(each, axes) for each in (given.stride, given.padding, given.dilation))
    extra = per_axis(given.output_padding, axes)
    is_below_stride = all(0 <= cells < step for cells, step in zip(extra, stride, strict=True))
    if not is_below_stride or (any(extra) and not given.transposed):
        raise Unsupported("its output padding is not below its stride")
    spelled_out = given._replace(stride=stride, padding=padding, dilation=dilation, output_padding=extra)
    channels_last = gives_channels_last(backward, image, w, bias, *spelled_out)
    options = ConvOptions(
        stride=stride,
        padding=on_both_sides(padding),
        dilation=dilation,
        groups=given.groups,
        algorithm="fast" if algorithm == "auto" and allows_fewer_digits() else algorithm,
        x_channels_last=channels_last,
        y_channels_last=channels_last,
    )
    batch, _, *size = image.shape
    if not given.transposed:
        window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
        y_shape = batch, w.shape[0], *window.output_size(size)
        return Convolution(x_shape=image.shape, w_shape=w.shape, y_shape=y_shape, dtype=w.dtype, options=options)
    for axis in range(axes):
        span = (w.shape[2 + axis] - 1) * dilation[axis] + 1
        size[axis] = (size[axis] - 1) * stride[axis] + span - 2 * padding[axis] + extra[axis]
    if min(size) < 1:
        raise Unsupported("its result is empty")
    x_shape = batch, w.shape[1] * given.groups, *size
    return Convolution(x_shape=x_shape, w_shape=w.shape, y_shape=image.shape, dtype=w.dtype, options=options)
