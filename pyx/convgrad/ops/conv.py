"""Convolution, its adjoint and its gradients."""

from typing import Any, Unpack, overload

import numpy as np

from convgrad._activations import ACTIVATIONS
from convgrad._bind import conv as binding
from convgrad.ops import _complex
from convgrad.ops._arrays import common_type, convert, is_float, read_array
from convgrad.ops._memory import allocate, memory_order
from convgrad.ops._options import (
    count_spatial_axes,
    is_sequence,
    read_choice,
    read_conv_options,
    read_float,
    read_lengths,
    read_shape,
)
from convgrad.ops._results import Gradients, read_accumulate, read_out
from convgrad.ops._types import Array, ArrayInput, ConvKeywords, DType, Ints, Names, Outs, Padding, Shape


def conv(
    x: ArrayInput,
    w: ArrayInput,
    bias: ArrayInput | None = None,
    *,
    act: str | None = None,
    slope: float = 0.01,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Convolve a batch of images with 1, 2 or 3 spatial axes.

    This is cross-correlation, as in every deep-learning framework: the kernel is not flipped, nor conjugated.
    ``y[n, k, o] = bias[k] + sum over c, tap of w[k, c, tap] * x[n, c, o * stride - before + tap * dilation]``.

    Parameters
    ----------
    x : array
        ``[N, C_in, *size]``, or ``[N, *size, C_in]`` with channels last.
    w : array
        ``[C_out, C_in / groups, *kernel]`` in either layout.
    bias : array, optional
        ``[C_out]``.
    act : str, optional
        An activation, applied after the bias and in the same pass: ``"relu"``, ``"relu6"``, ``"leaky_relu"``,
        ``"silu"``, ``"hardswish"`` or ``"gelu"``. It cannot go with `accumulate` or with complex operands.
    slope : float
        Of ``"leaky_relu"``, for negative values.
    groups : int
        Splits the channels into independent groups. ``groups == C_in`` is a depthwise convolution.
    stride, padding, padding_mode, dilation, layout, algorithm, out, accumulate
        See ``help(convgrad)``.

    Returns
    -------
    y : ndarray
        In the layout and memory order of `x`.
    """
    x, w = read_array("x", x), read_array("w", w)
    dtype = common_type(True, x=x, w=w)
    axes = count_spatial_axes("x", x.shape)
    accumulate = read_accumulate(accumulate, out)
    options = read_conv_options(axes, stride, padding, dilation, groups, layout, algorithm, accumulate, padding_mode)
    bias = None if bias is None else _complex.read_bias(bias, dtype)
    activation, slope = _read_activation(act, dtype), read_float("slope", slope)
    if out is None:
        y = allocate(x, binding.conv_shape(x, w, options), dtype, memory_order(x, options[2]))
    else:
        y = read_out(out, dtype)
    if dtype.kind == "c":
        _complex.conv(x, w, bias, y, options)
    else:
        binding.conv(convert(x, dtype), convert(w, dtype), bias, y, options, False, None, activation, slope)
    return y if out is None else out


def conv_transpose(
    y: ArrayInput,
    w: ArrayInput,
    size: Ints | None = None,
    *,
    bias: ArrayInput | None = None,
    act: str | None = None,
    slope: float = 0.01,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Apply the exact adjoint of `conv` with the same arguments: the ``x`` gradient, without needing ``x``.

    On complex data it is the Hermitian adjoint, which conjugates `w`.

    Parameters
    ----------
    y : array
        Shaped like the output of `conv`, with ``C_out`` channels.
    w : array
        ``[C_out, C_in / groups, *kernel]``, as for `conv`.
    size : int or sequence of ints, optional
        The spatial size of the result, since under a stride several sizes give the same `y`. The default is the size
        of `out`, else the smallest that fits, or for ``"same"`` the size of `y` times `stride`.
    bias : array, optional
        ``[C_in]``, added to the result.
    act, slope, stride, padding, padding_mode, dilation, groups, layout, algorithm, out, accumulate
        As for `conv`.

    Returns
    -------
    x : ndarray
        With ``C_in`` channels, in the layout and memory order of `y`.
    """
    y, w = read_array("y", y), read_array("w", w)
    dtype = common_type(True, y=y, w=w)
    axes = count_spatial_axes("y", y.shape)
    accumulate = read_accumulate(accumulate, out)
    options = read_conv_options(axes, stride, padding, dilation, groups, layout, algorithm, accumulate, padding_mode)
    lengths = None if size is None else read_lengths("size", size, axes)
    bias = None if bias is None else _complex.read_bias(bias, dtype)
    activation, slope = _read_activation(act, dtype), read_float("slope", slope)
    if out is None:
        x = allocate(y, binding.conv_shape(y, w, options, True, lengths), dtype, memory_order(y, options[2]))
    else:
        x = read_out(out, dtype)
    if dtype.kind == "c":
        _complex.conv(y, w, bias, x, options, True, lengths)
    else:
        binding.conv(convert(y, dtype), convert(w, dtype), bias, x, options, True, lengths, activation, slope)
    return x if out is None else out


def _read_activation(act: Any, dtype: DType) -> int:
    activation = read_choice("act", act, ACTIVATIONS)
    if act is not None and dtype.kind == "c":
        raise ValueError(f"act is {act!r} for {dtype} operands; expected None, as activations take real numbers")
    return activation.code


class _Keywords(ConvKeywords, total=False):
    padding_mode: str
    accumulate: bool


@overload
def conv_grad(
    x: ArrayInput, w: ArrayInput, dy: ArrayInput, *, wrt: str, out: Array | None = ..., **kw: Unpack[_Keywords]
) -> Array: ...
@overload
def conv_grad(
    x: ArrayInput, w: ArrayInput, dy: ArrayInput, *, wrt: Names = ..., out: Outs | None = ..., **kw: Unpack[_Keywords]
) -> tuple[Array, ...]: ...
def conv_grad(
    x: ArrayInput,
    w: ArrayInput,
    dy: ArrayInput,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
    wrt: str | Names = ("x", "w"),
    out: Array | Outs | None = None,
    accumulate: bool = False,
) -> Array | tuple[Array, ...]:
    """Take the gradients of `conv`, given the gradient `dy` of its output.

    Parameters
    ----------
    x, w : array or shape tuple
        What `conv` was given. A shape is enough for `x` unless ``"w"`` is wanted, and for `w` unless ``"x"`` is.
    dy : array
        Shaped like the output of `conv`.
    wrt : str or tuple of str
        Any of ``"x"``, ``"w"`` and ``"bias"``. What is not named is not computed.
    stride, padding, padding_mode, dilation, groups, layout, algorithm, out, accumulate
        As for `conv`.

    Returns
    -------
    ndarray, or a tuple in the order of `wrt`
        The ``x`` gradient has the memory order of `x`, or of `dy` if `x` is a shape.
    """
    gradients = Gradients(wrt, ("x", "w", "bias"), out, accumulate)
    needs_x, needs_w = "w" in gradients.names, "x" in gradients.names
    x_array, x_shape = read_array_or_shape("x", x)
    w_array, w_shape = read_array_or_shape("w", w)
    if needs_x and x_array is None:
        raise TypeError(f'x is the shape {x_shape}; expected an array, since the "w" gradient needs its values')
    if needs_w and w_array is None:
        raise TypeError(f'w is the shape {w_shape}; expected an array, since the "x" gradient needs its values')
    dy = read_array("dy", dy)
    dtype = common_type(True, x=x_array, w=w_array, dy=dy)
    axes = count_spatial_axes("x", x_shape)
    options = read_conv_options(
        axes, stride, padding, dilation, groups, layout, algorithm, gradients.accumulate, padding_mode
    )
    order = memory_order(dy if x_array is None else x_array, options[2])
    is_complex = dtype.kind == "c"
    dy = convert(dy, dtype if dy.dtype.kind == "c" or not is_complex else np.finfo(dtype).dtype)
    if x_array is None or w_array is None:
        # A mistaken shape should be reported as that, not as a failure to allocate it.
        binding.conv_grad(x_shape, w_shape, dy.real if is_complex else dy, None, None, None, options)
    dx = gradients.place("x", dy, x_shape, dtype, order)
    dw = gradients.place("w", dy, w_shape, dtype)
    dbias = gradients.place("bias", dy, w_shape[:1], dtype)
    if is_complex:
        factors = x_shape if x_array is None else x_array, w_shape if w_array is None else w_array
        _complex.conv_grad(*factors, dy, {"x": dx, "w": dw, "bias": dbias}, options, dtype)
        return gradients.deliver()
    x_factor = x_shape if x_array is None else _as_factor(x_array, dtype, needs_x)
    w_factor = w_shape if w_array is None else _as_factor(w_array, dtype, needs_w)
    binding.conv_grad(x_factor, w_factor, dy, dx, dw, dbias, options)
    return gradients.deliver()


def read_array_or_shape(name: str, value: Any) -> tuple[Array | None, Shape]:
    """Images and filters have several axes, so a flat tuple can only be a shape."""
    if isinstance(value, tuple) and not any(map(is_sequence, value)):
        return None, read_shape(name, value)
    array = read_array(name, value)
    return array, array.shape


def _as_factor(array: Array, dtype: DType, needed: bool) -> Array | Shape:
    """Never copies values that are not needed; where no copy is due, the core sees them, to check `out` against."""
    if needed:
        return convert(array, dtype)
    return array if is_float(array.dtype) and array.flags.aligned else array.shape
