"""Describes how a convolution would run, without running it."""

from typing import Any

import numpy as np

from convgrad._bind import conv as binding
from convgrad._core.order import dense_steps
from convgrad._cpu.runtime import processor
from convgrad.ops._arrays import FLOAT32, common_type, is_on_gpu
from convgrad.ops._memory import Order, memory_order
from convgrad.ops._options import count_spatial_axes, read_conv_options
from convgrad.ops._types import Array, ArrayInput, DType, Ints, Padding, Shape
from convgrad.ops.conv import read_array_or_shape

_Outline = tuple[Shape, tuple[int, ...], DType]  # shape, strides in elements, type


def explain(
    x: ArrayInput,
    w: ArrayInput,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> str:
    """Describe the plan for a convolution and its gradients: algorithm, blocks, tasks and scratch.

    The text is for people. Its wording is free to change in any release, so do not parse it.

    Parameters
    ----------
    x, w : array or shape tuple
        A shape stands for a C-contiguous float32 array. No values are read.
    stride, padding, padding_mode, dilation, groups, layout, algorithm
        As for `conv`.
    """
    plans = _plans(
        x,
        w,
        stride=stride,
        padding=padding,
        padding_mode=padding_mode,
        dilation=dilation,
        groups=groups,
        layout=layout,
        algorithm=algorithm,
    )
    lines = [f"instruction set: {processor.instruction_set()}"]
    for plan in plans:
        lines += [
            f"{plan['pass']}: {plan['algorithm']}",
            *(["  may skip zeros"] if plan["may_skip_zeros"] else []),
            f"  panel: {plan['panel']}",
            f"  block: {plan['block']}",
            f"  tasks: {plan['tasks']}, threads: {plan['threads']}, scratch: {-(-plan['scratch'] // 1024):,} KiB",
        ]
    return "\n".join(lines)


def _plans(
    x: ArrayInput,
    w: ArrayInput,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> list[dict[str, Any]]:
    """One dict per pass, as _cpu/ops/explain.pyx makes them."""
    x_array, x_shape = read_array_or_shape("x", x)
    w_array, w_shape = read_array_or_shape("w", w)
    if any(array is not None and is_on_gpu(array) for array in (x_array, w_array)):
        raise TypeError(
            "x or w is in device memory; expected host arrays or shapes, as explain describes the CPU's plan"
        )
    stand_in = np.empty(0, FLOAT32)
    dtype = common_type(x=stand_in if x_array is None else x_array, w=stand_in if w_array is None else w_array)
    axes = count_spatial_axes("x", x_shape)
    options = read_conv_options(axes, stride, padding, dilation, groups, layout, algorithm, False, padding_mode)
    y_shape = binding.conv_shape(x_shape, w_shape, options)
    order = None if x_array is None else memory_order(x_array, options[2])
    plans: list[dict[str, Any]] = binding.conv_plans(
        _operand_outline(x_array, x_shape, dtype, options[2]),
        _operand_outline(w_array, w_shape, dtype, options[2]),
        _dense_outline(y_shape, dtype, order),
        _dense_outline(x_shape, dtype, order),
        _dense_outline(w_shape, dtype, None),
        options,
    )
    return plans


def _operand_outline(array: Array | None, shape: Shape, dtype: DType, layout: int) -> _Outline:
    if array is None:
        return _dense_outline(shape, dtype, None)
    if array.dtype == dtype and array.flags.aligned:
        return shape, tuple(stride // dtype.itemsize for stride in array.strides), dtype
    stored = tuple(length if stride else 1 for length, stride in zip(shape, array.strides, strict=True))
    _, steps, _ = _dense_outline(stored, dtype, memory_order(array, layout))
    return shape, tuple(step if stride else 0 for step, stride in zip(steps, array.strides, strict=True)), dtype


def _dense_outline(shape: Shape, dtype: DType, order: Order) -> _Outline:
    return shape, dense_steps(shape, order), dtype


def gains_from_integers() -> bool:
    """Whether ``algorithm="fast"`` differs from ``"auto"`` on this processor, going by a wide 1x1 layer."""
    layer = (16, 512, 28, 28), (512, 512, 1, 1)
    return _plans(*layer, algorithm="fast") != _plans(*layer)
