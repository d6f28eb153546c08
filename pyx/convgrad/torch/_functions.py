"""convgrad's functions on tensors. Each reads its arguments, and calls one operator."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

import convgrad
from convgrad._adapter.switch import expect_algorithm
from convgrad._borders import read_padding_mode
from convgrad.torch._ops import columns as column_ops
from convgrad.torch._ops import conv as conv_ops
from convgrad.torch._ops import prelu as prelu_ops
from convgrad.torch._ops.columns import Columns, ColumnsOptions, Volume, split_volume
from convgrad.torch._ops.conv import ConvInputs, ConvOptions, TransposeInputs, TransposeOptions, flat_padding
from convgrad.torch._ops.prelu import PreluInputs, PreluOptions
from convgrad.torch._tensors import Ints, expect_tensors, in_common_type, is_channels_last, sum_type


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Tensor:
    """Convolve a batch of images: `convgrad.conv` with autograd, to any order."""
    image, w, axis = _read_operands("x", x, w, bias, layout)
    window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    options = _read_conv_options(
        image, window, image.shape[2:], groups=groups, algorithm=algorithm, padding_mode=padding_mode
    )
    return _to_layout(conv_ops.conv(ConvInputs(x=image, w=w, bias=bias), options).y, axis)


def conv_transpose(
    y: Tensor,
    w: Tensor,
    size: Any = None,
    *,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Tensor:
    """Apply the adjoint of `conv`: `convgrad.conv_transpose` with autograd, to any order."""
    image, w, axis = _read_operands("y", y, w, bias, layout)
    window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    size = window.input_size(image.shape[2:], size)
    options = _read_conv_options(image, window, size, groups=groups, algorithm=algorithm, padding_mode=padding_mode)
    result = conv_ops.conv_transpose(TransposeInputs(y=image, w=w, bias=bias), TransposeOptions(size, options))
    return _to_layout(result.x, axis)


def vol2col(
    vol: Tensor,
    kernel: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    layout: str = "channels_first",
) -> Tensor:
    """Unfold 1, 2 or 3 spatial axes into columns: `convgrad.vol2col` with autograd, to any order."""
    expect_tensors(vol=vol)
    convgrad.channel_axis(layout)
    if not _is_sequence(kernel):
        if layout.lower() not in ("channels_first", "channels_last", "ncdhw", "ndhwc"):
            raise ValueError(
                f"kernel is the int {kernel}, which means three spatial axes, but layout is {layout!r}; "
                "expected a sequence with one length per spatial axis"
            )
        kernel = (kernel,) * 3
    window = convgrad.Window(kernel, stride=stride, padding=padding, dilation=dilation)
    _, size = split_volume(vol, len(window.kernel), layout)
    options = _read_columns_options(window, size, layout=layout, padding_mode=padding_mode)
    return column_ops.vol2col(Volume(vol), options).col


def col2vol(
    col: Tensor,
    size: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    layout: str = "channels_first",
) -> Tensor:
    """Sum columns into a volume: `convgrad.col2vol` with autograd, to any order."""
    expect_tensors(col=col)
    convgrad.channel_axis(layout)
    axes = len(size) if _is_sequence(size) else (col.ndim - 1) // 2
    if not 1 <= axes <= 3 or col.ndim - 2 * axes not in (1, 2):
        raise ValueError(
            f"col has shape {tuple(col.shape)} and size is {size}; "
            "expected [C, *kernel, *output] or a batch of those, for 1, 2 or 3 spatial axes"
        )
    window = convgrad.Window(col.shape[-2 * axes : -axes], stride=stride, padding=padding, dilation=dilation)
    size = window.input_size(col.shape[-axes:], size)
    values = col if col.is_floating_point() or col.is_complex() else col.double()
    options = _read_columns_options(window, size, layout=layout, padding_mode=padding_mode)
    return column_ops.col2vol(Columns(values), options).vol


def prelu(x: Tensor, alpha: Tensor | float, *, mode: str | None = None, layout: str = "channels_first") -> Tensor:
    """Apply the parametric ReLU: `convgrad.prelu` with autograd, to any order."""
    expect_tensors(x=x)
    convgrad.channel_axis(layout)
    if not (mode is None or isinstance(mode, str)):
        raise TypeError(f'mode is {mode!r}; expected None, "all", "channel" or "element"')
    (x,) = in_common_type(x)
    if isinstance(alpha, Real):
        alpha = x.new_full((), float(alpha), dtype=sum_type(x))
    expect_tensors(x=x, alpha=alpha)
    return prelu_ops.prelu(PreluInputs(x=x, alpha=alpha), PreluOptions(mode=mode, layout=layout)).y


def _read_operands(name: str, image: Tensor, w: Tensor, bias: Tensor | None, layout: str) -> tuple[Tensor, Tensor, int]:
    expect_tensors(**{name: image}, w=w, **({} if bias is None else {"bias": bias}))
    if not 3 <= image.ndim <= 5 or w.ndim != image.ndim:
        raise ValueError(
            f"{name} has shape {tuple(image.shape)} and w {tuple(w.shape)}; expected a batch, a channel and 1 to 3 "
            "spatial axes, and [C_out, C_in / groups, *kernel] with as many"
        )
    axis = convgrad.channel_axis(layout)
    image, w = in_common_type(image, w)
    return image if axis == 1 else image.movedim(axis, 1), w, axis


def _to_layout(image: Tensor, axis: int) -> Tensor:
    return image if axis == 1 else image.movedim(1, axis)


def _read_conv_options(
    image: Tensor, window: convgrad.Window, size: Ints, *, groups: int, algorithm: str, padding_mode: str
) -> ConvOptions:
    """`size` is the spatial size of a plain convolution's input."""
    if isinstance(groups, bool) or not isinstance(groups, (int, Integral, torch.SymInt)):
        raise TypeError(f"groups is {groups!r}; expected an int")
    expect_algorithm(algorithm)
    if groups < 1:
        raise ValueError(f"groups is {groups}; expected at least 1")
    channels_last = is_channels_last(image)
    return ConvOptions(
        stride=window.stride,
        padding=flat_padding(window, size),
        dilation=window.dilation,
        groups=int(groups),
        algorithm=algorithm,
        x_channels_last=channels_last,
        y_channels_last=channels_last,
        padding_mode=read_padding_mode(padding_mode),
    )


def _read_columns_options(window: convgrad.Window, size: Ints, *, layout: str, padding_mode: str) -> ColumnsOptions:
    return ColumnsOptions(
        size=size,
        kernel=window.kernel,
        stride=window.stride,
        padding=flat_padding(window, size),
        dilation=window.dilation,
        layout=layout,
        padding_mode=read_padding_mode(padding_mode),
    )


def _is_sequence(lengths: Any) -> bool:
    return isinstance(lengths, Sequence) or getattr(lengths, "ndim", 0) > 0
