"""Plans for ``aten::im2col`` and ``aten::col2im``."""

import math

from torch import Tensor

import convgrad
from convgrad.torch import _bridge
from convgrad.torch._planning.cache import Ints, Left, Run, expect_floats, maker
from convgrad.torch._planning.thresholds import expect_elements


def _plan_columns(name: str, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> tuple[Run, Ints]:
    """The call, and the last axes of its columns."""
    if {len(each) for each in (size, kernel, dilation, padding, stride)} != {2}:
        raise Left("an option has not two entries")
    output = convgrad.Window(kernel, stride=stride, padding=padding, dilation=dilation).output_size(size)
    pairs = [cells for cells in padding for _side in (0, 1)]
    lengths = kernel if name == "vol2col" else size
    return _bridge.Call(name, stride=stride, padding=pairs, dilation=dilation, lengths=lengths), (*kernel, *output)


def plan_im2col(image: Tensor, *window: Ints) -> Run:
    expect_floats(image)
    expect_elements(image.shape)
    if image.ndim not in (3, 4):
        raise Left("it is not an image or a batch of them")
    *batch, channels = image.shape[:-2]
    call, axes = _plan_columns("vol2col", image.shape[-2:], *window)
    new_columns = maker((*batch, channels * math.prod(axes[:2]), math.prod(axes[2:])), image.dtype)

    def run(image: Tensor, *_window: Ints) -> Tensor:
        columns: Tensor = new_columns()
        call(image, columns.view(*batch, channels, *axes))
        return columns

    return run


def plan_col2im(columns: Tensor, size: Ints, *window: Ints) -> Run:
    expect_floats(columns)
    expect_elements(columns.shape)
    call, axes = _plan_columns("col2vol", size, *window)
    *batch, rows, pixels = columns.shape
    channels, spare = divmod(rows, math.prod(axes[:2]))
    if len(batch) > 1 or spare or pixels != math.prod(axes[2:]) or min(size) < 1:
        raise Left("its columns do not fit its window")
    new_image = maker((*batch, channels, *size), columns.dtype)

    def run(columns: Tensor, *_rest: Ints) -> Tensor | None:
        call(columns.view(*batch, channels, *axes), image := new_image())
        return image

    return run
