"""`vol2col` and `col2vol`: two operators with the same options, each the derivative of the other."""

from typing import Any, NamedTuple

from torch import Tensor

import convgrad
from convgrad.torch import _bridge
from convgrad.torch._ops.operator import Derivative, Kernel, Operator
from convgrad.torch._tensors import FLOAT_TYPES, Ints, lend, new_tensor, where_torch_runs


class Volume(NamedTuple):
    vol: Tensor


class Columns(NamedTuple):
    col: Tensor


class ColumnsOptions(NamedTuple):
    size: Ints  # the volume's spatial size
    kernel: Ints
    stride: Ints
    padding: Ints  # as in ConvOptions
    dilation: Ints
    layout: str = "channels_first"
    padding_mode: str = "zeros"

    def keywords(self) -> dict[str, Any]:
        """Those that convgrad's two functions share."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "layout", "padding_mode")}

    def output_size(self) -> Ints:
        window = convgrad.Window(self.kernel, stride=self.stride, padding=self.padding, dilation=self.dilation)
        return window.output_size(self.size)


def split_volume(vol: Tensor, axes: int, layout: str) -> tuple[Ints, Ints]:
    """Its batch, if any, and channels; and its spatial size."""
    shape = tuple(vol.shape)
    if len(shape) - axes not in (1, 2):
        raise ValueError(f"vol has shape {shape}; expected a channel axis and {axes} spatial, with or without a batch")
    if convgrad.channel_axis(layout) == 1:
        return shape[:-axes], shape[-axes:]
    return (*shape[: -axes - 1], shape[-1]), shape[-axes - 1 : -1]


def _new_columns(volume: Volume, options: ColumnsOptions) -> Columns:
    leading, _ = split_volume(volume.vol, len(options.kernel), options.layout)
    return Columns(new_tensor(volume.vol, (*leading, *options.kernel, *options.output_size())))


def _new_volume(columns: Columns, options: ColumnsOptions) -> Volume:
    *batch, channels = columns.col.shape[: -2 * len(options.size)]
    image = (channels, *options.size) if convgrad.channel_axis(options.layout) == 1 else (*options.size, channels)
    return Volume(new_tensor(columns.col, (*batch, *image)))


def _suits_bridge(tensor: Tensor) -> bool:
    """Otherwise convgrad's Python function serves, which has the GPU and the other types."""
    return bool(tensor.is_cpu and tensor.dtype in FLOAT_TYPES)


def _plan_vol2col(volume: Volume, options: ColumnsOptions) -> Kernel[Volume, Columns]:
    if _suits_bridge(volume.vol):
        return _bridge.Kernel("vol2col", Volume, Columns, columns=options)

    def kernel(volume: Volume, columns: Columns) -> None:
        with where_torch_runs(volume.vol):
            convgrad.vol2col(lend(volume.vol), options.kernel, out=columns.col, **options.keywords())

    return kernel


def _plan_col2vol(columns: Columns, options: ColumnsOptions) -> Kernel[Columns, Volume]:
    if _suits_bridge(columns.col):
        return _bridge.Kernel("col2vol", Columns, Volume, columns=options)

    def kernel(columns: Columns, volume: Volume) -> None:
        with where_torch_runs(columns.col):
            convgrad.col2vol(lend(columns.col), options.size, out=volume.vol, **options.keywords())

    return kernel


def _save_nothing(_ctx: Any, _inputs: object, _results: object) -> None:
    """Both operators are linear."""


vol2col: Operator[Volume, ColumnsOptions, Columns] = Operator(
    "vol2col",
    Volume,
    ColumnsOptions,
    Columns,
    new_results=_new_columns,
    plan_kernel=_plan_vol2col,
    derivative=Derivative(_save_nothing, lambda ctx, _wanted, gradient: col2vol(gradient, ctx.options)),
)
col2vol: Operator[Columns, ColumnsOptions, Volume] = Operator(
    "col2vol",
    Columns,
    ColumnsOptions,
    Volume,
    new_results=_new_volume,
    plan_kernel=_plan_col2vol,
    derivative=Derivative(_save_nothing, lambda ctx, _wanted, gradient: vol2col(gradient, ctx.options)),
)
