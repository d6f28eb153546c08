"""Planners for ``aten::im2col`` and ``aten::col2im``, whose columns are convgrad's with their axes merged."""

import math

from torch import Tensor

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._ops.columns import Columns, ColumnsOptions, Volume, col2vol, vol2col
from convgrad.torch._ops.conv import on_both_sides
from convgrad.torch._ops.operator import Plan, allocator_like
from convgrad.torch._planning.cache import Run
from convgrad.torch._planning.checks import expect_floats
from convgrad.torch._planning.thresholds import expect_enough_elements
from convgrad.torch._tensors import Ints, new_tensor


def plan_im2col(image: Tensor, *window: Ints) -> Run:
    expect_floats(image)
    expect_enough_elements(image.shape)
    if image.ndim not in (3, 4):
        raise Unsupported("it is not an image or a batch of them")
    *batch, channels = image.shape[:-2]
    options = _read_options(image.shape[-2:], *window)
    output = options.output_size()
    new_columns = allocator_like(new_tensor(image, (*batch, channels * math.prod(options.kernel), math.prod(output))))
    shape, fill = (*batch, channels, *options.kernel, *output), vol2col.plan_kernel(Volume(image), options)

    def forward(image: Tensor, *_window: Ints) -> Tensor:
        columns = new_columns()  # an operator's result must be no view
        fill(Volume(image), Columns(columns.view(shape)))
        return columns

    return forward


def plan_col2im(columns: Tensor, size: Ints, *window: Ints) -> Run:
    expect_floats(columns)
    expect_enough_elements(columns.shape)
    options = _read_options(size, *window)
    *batch, rows, pixels = columns.shape
    output = options.output_size()
    channels, spare = divmod(rows, math.prod(options.kernel))
    if len(batch) > 1 or spare or pixels != math.prod(output) or min(size) < 1:
        raise Unsupported("its columns do not fit its window")
    shape = *batch, channels, *options.kernel, *output
    run = Plan(col2vol, Columns(columns.view(shape)), options).run
    return lambda columns, *_options: run(Columns(columns.view(shape))).vol


def _read_options(size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> ColumnsOptions:
    if {len(each) for each in (size, kernel, dilation, padding, stride)} != {2}:
        raise Unsupported("an option has not two entries")
    return ColumnsOptions(size=size, kernel=kernel, stride=stride, padding=on_both_sides(padding), dilation=dilation)
