"""`vol2col` and `col2vol` as two operators, each the derivative of the other.

Both take the lengths that their operand's shape does not give, then the window with flat padding, the layout, and the
padding mode.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import convgrad
from convgrad._borders import read_padding_mode
from convgrad.torch._autograd import Gradients
from convgrad.torch._ops.conv import Ints, flat_padding
from convgrad.torch._ops.operator import Operator
from convgrad.torch._tensors import expect_tensors, lend, where_torch_runs

_OPTIONS = 'SymInt[] stride, SymInt[] padding, SymInt[] dilation, str layout, str padding_mode="zeros"'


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
    _, size = _split_volume(vol, len(window.kernel), layout)
    return unfold_operator(vol, window.kernel, *_options(window, size, layout, padding_mode))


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
    return fold_operator(values, size, *_options(window, size, layout, padding_mode))


def _is_sequence(lengths: Any) -> bool:
    return isinstance(lengths, Sequence) or getattr(lengths, "ndim", 0) > 0


def _options(window: convgrad.Window, size: Ints, layout: str, mode: str) -> tuple[Ints, Ints, Ints, str, str]:
    return window.stride, flat_padding(window, size), window.dilation, layout, read_padding_mode(mode)


def _split_volume(vol: Tensor, axes: int, layout: str) -> tuple[Ints, Ints]:
    """Its batch, if any, and channels; and its spatial size."""
    shape = tuple(vol.shape)
    if len(shape) - axes not in (1, 2):
        raise ValueError(f"vol has shape {shape}; expected a channel axis and {axes} spatial, with or without a batch")
    if convgrad.channel_axis(layout) == 1:
        return shape[:-axes], shape[-axes:]
    return (*shape[: -axes - 1], shape[-1]), shape[-axes - 1 : -1]


def _new_columns(
    vol: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, layout: str, _mode: str = "zeros"
) -> Tensor:
    leading, size = _split_volume(vol, len(kernel), layout)
    output = convgrad.Window(kernel, stride=stride, padding=padding, dilation=dilation).output_size(size)
    return vol.new_empty((*leading, *kernel, *output))


def _unfold(
    vol: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, layout: str, mode: str = "zeros"
) -> Tensor:
    col = _new_columns(vol, kernel, stride, padding, dilation, layout)
    with where_torch_runs(vol):
        convgrad.vol2col(
            lend(vol),
            kernel,
            stride=stride,
            padding=padding,
            padding_mode=mode,
            dilation=dilation,
            layout=layout,
            out=col,
        )
    return col


def _new_volume(
    col: Tensor, size: Ints, _stride: Ints, _padding: Ints, _dilation: Ints, layout: str, _mode: str = "zeros"
) -> Tensor:
    *batch, channels = col.shape[: -2 * len(size)]
    return col.new_empty((*batch, channels, *size) if convgrad.channel_axis(layout) == 1 else (*batch, *size, channels))


def _fold(
    col: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, layout: str, mode: str = "zeros"
) -> Tensor:
    vol = _new_volume(col, size, stride, padding, dilation, layout)
    with where_torch_runs(col):
        convgrad.col2vol(
            lend(col),
            size,
            stride=stride,
            padding=padding,
            padding_mode=mode,
            dilation=dilation,
            layout=layout,
            out=vol,
        )
    return vol


def _keep_size(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    vol, kernel, *options = inputs
    ctx.adjoint = fold_operator, _split_volume(vol, len(kernel), options[3])[1], *options


def _keep_kernel(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    col, size, *options = inputs
    ctx.adjoint = unfold_operator, col.shape[-2 * len(size) : -len(size)], *options


def _apply_adjoint(ctx: Any, gradient: Tensor) -> Gradients:
    operator, *rest = ctx.adjoint
    return operator(gradient, *rest), *[None] * len(rest)


unfold_operator = Operator(
    f"vol2col(Tensor vol, SymInt[] kernel, {_OPTIONS}) -> Tensor", _unfold, _new_columns, _keep_size, _apply_adjoint
)
fold_operator = Operator(
    f"col2vol(Tensor col, SymInt[] size, {_OPTIONS}) -> Tensor", _fold, _new_volume, _keep_kernel, _apply_adjoint
)
