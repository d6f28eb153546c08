"""The fused ResNet unit and its gradients."""

from typing import Any, Literal, overload

import numpy as np

from convgrad import _bind
from convgrad.ops._arrays import FLOAT32, FLOAT64, common_type, convert, read_array, read_parameter, read_writable
from convgrad.ops._devices import kernels_for
from convgrad.ops._memory import Order, allocate, memory_order, other_layout_order
from convgrad.ops._options import (
    ALGORITHMS,
    CHANNELS_LAST,
    count_spatial_axes,
    read_choice,
    read_float,
    read_int,
    read_layout,
    read_window,
)
from convgrad.ops._results import Gradients, read_out
from convgrad.ops._saved import Branch, Saved, SavedBranch
from convgrad.ops._types import Array, ArrayInput, DType, Ints, Names, Outs, Padding, Shape
from convgrad.ops.unit_parts import BatchNorm, Shortcut

_MODES = {"train": 0, "frozen": 1, "infer": 2}  # as in convgrad.h
_ACTIVATIONS = {"relu": 1, None: 0}
_MASK_TYPE = np.dtype(np.uint8)
_MAIN_NAMES = ("x", "w", "scale", "bias")
_SHORTCUT_NAMES = ("z", "w_z", "scale_z", "bias_z")


@overload
def resnet_unit(
    x: ArrayInput,
    w: ArrayInput,
    bn: BatchNorm,
    *,
    z: ArrayInput | None = ...,
    shortcut: Shortcut | None = ...,
    stride: Ints = ...,
    padding: Padding = ...,
    dilation: Ints = ...,
    groups: int = ...,
    act: str | None = ...,
    mode: Literal["train", "frozen"] = ...,
    momentum: float = ...,
    eps: float = ...,
    layout: str = ...,
    algorithm: str = ...,
    out: Array | None = ...,
) -> tuple[Array, Saved]: ...
@overload
def resnet_unit(
    x: ArrayInput,
    w: ArrayInput,
    bn: BatchNorm,
    *,
    z: ArrayInput | None = ...,
    shortcut: Shortcut | None = ...,
    stride: Ints = ...,
    padding: Padding = ...,
    dilation: Ints = ...,
    groups: int = ...,
    act: str | None = ...,
    mode: Literal["infer"],
    momentum: float = ...,
    eps: float = ...,
    layout: str = ...,
    algorithm: str = ...,
    out: Array | None = ...,
) -> tuple[Array, None]: ...
@overload
def resnet_unit(
    x: ArrayInput,
    w: ArrayInput,
    bn: BatchNorm,
    *,
    z: ArrayInput | None = ...,
    shortcut: Shortcut | None = ...,
    stride: Ints = ...,
    padding: Padding = ...,
    dilation: Ints = ...,
    groups: int = ...,
    act: str | None = ...,
    mode: str,
    momentum: float = ...,
    eps: float = ...,
    layout: str = ...,
    algorithm: str = ...,
    out: Array | None = ...,
) -> tuple[Array, Saved | None]: ...
def resnet_unit(
    x: ArrayInput,
    w: ArrayInput,
    bn: BatchNorm,
    *,
    z: ArrayInput | None = None,
    shortcut: Shortcut | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    act: str | None = "relu",
    mode: str = "train",
    momentum: float = 0.9,
    eps: float = 1e-5,
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Array | None = None,
) -> tuple[Array, Saved | None]:
    """Run a fused ResNet unit, ``y = act(BN(conv(x, w)) + r)``, with 1, 2 or 3 spatial axes.

    Parameters
    ----------
    x, w, stride, padding, dilation, groups, layout, algorithm, out
        As for `conv`.
    bn : BatchNorm
    z : array, optional
        The residual ``r``, shaped like ``y``; or with `shortcut`, that shortcut's input.
    shortcut : Shortcut, optional
        Makes ``r = BN(conv(z, shortcut.w))``.
    act : {"relu", None}
    mode : {"train", "frozen", "infer"}
        ``"train"`` normalises with the batch's mean and biased variance, and updates ``bn.mean`` and ``bn.var`` in
        place. The other two normalise with those running statistics and leave them alone.
    momentum : float
        ``running = momentum * running + (1 - momentum) * batch``, with the unbiased variance. This is one minus
        PyTorch's momentum.
    eps : float
        Added to the variance.

    Returns
    -------
    y : ndarray
        In the layout and memory order of `x`.
    saved
        For `resnet_unit_grad`; None in ``"infer"``. It has ``conv``, ``mean`` and ``invstd``, the same three with
        ``_z`` for a shortcut, ``mask`` and ``unpack_mask()``. The operands must stay unchanged while it is in use.
    """
    layout_code = read_layout(layout)
    options = (
        read_float("momentum", momentum),
        read_float("eps", eps),
        read_choice("mode", mode, _MODES),
        bool(read_choice("act", act, _ACTIVATIONS)),
        layout_code,
        read_choice("algorithm", algorithm, ALGORITHMS),
    )
    if shortcut is not None and not isinstance(shortcut, Shortcut):
        raise TypeError(f"shortcut is of type {type(shortcut).__name__}; expected a Shortcut or None")
    if shortcut is not None and z is None:
        raise ValueError("z is None; expected the input of the shortcut")
    x, w = read_array("x", x), read_array("w", w)
    z = None if z is None else read_array("z", z)
    w_z = None if shortcut is None else read_array("shortcut.w", shortcut.w)
    dtype = common_type(x=x, w=w, z=z, **{"shortcut.w": w_z})
    axes = count_spatial_axes("x", x.shape)
    order = memory_order(x, layout_code)
    training = mode == "train"

    main = _read_branch("", axes, x, w, bn, stride, padding, dilation, groups, dtype, training)
    second = None
    if shortcut is not None and z is not None and w_z is not None:
        geometry = shortcut.stride, shortcut.padding, shortcut.dilation, shortcut.groups
        second = _read_branch("shortcut.", axes, z, w_z, shortcut.bn, *geometry, dtype, training)
    added = None if z is None or second is not None else convert(z, dtype)

    shape = _bind.conv_shape(main.x, main.w, (main.window, main.groups, layout_code, 0, False))
    y = allocate(x, shape, dtype, order) if out is None else read_out(out, dtype)
    mask = saved = None
    if mode != "infer":
        states = [_allocate_state(branch, shape, order, layout_code) for branch in (main, second) if branch]
        if act is not None:
            mask = allocate(x, ((states[0].conv_in_memory.size + 7) // 8,), _MASK_TYPE)
        saved = Saved(states, mask, added is not None, order, options)
    kernels_for(x).resnet_unit(main, second, added, y, mask, options)
    return (y if out is None else out), saved


@overload
def resnet_unit_grad(
    saved: Saved, dy: ArrayInput, *, wrt: str, out: Array | None = ..., accumulate: bool = ...
) -> Array: ...
@overload
def resnet_unit_grad(
    saved: Saved, dy: ArrayInput, *, wrt: Names | None = ..., out: Outs | None = ..., accumulate: bool = ...
) -> tuple[Array, ...]: ...
def resnet_unit_grad(
    saved: Saved,
    dy: ArrayInput,
    *,
    wrt: str | Names | None = None,
    out: Array | Outs | None = None,
    accumulate: bool = False,
) -> Array | tuple[Array, ...]:
    """Take the gradients of `resnet_unit`, given the gradient `dy` of its output.

    Parameters
    ----------
    saved
        The second result of `resnet_unit`, in mode ``"train"`` or ``"frozen"``.
    dy : array
        Shaped like the unit's output.
    wrt : str or tuple of str, optional
        The default is every input that the call had, in this order: ``"x", "w", "scale", "bias", "z", "w_z",
        "scale_z", "bias_z"``.
    out, accumulate
        See ``help(convgrad)``.

    Returns
    -------
    ndarray, or a tuple in the order of `wrt`
        The gradients of scales and biases are float32, or float64 for float64 data.
    """
    if not isinstance(saved, Saved):
        raise TypeError(
            f"saved is of type {type(saved).__name__}; "
            'expected the second result of resnet_unit in mode "train" or "frozen"'
        )
    known = input_names(saved)
    gradients = Gradients(known if wrt is None else wrt, known, out, accumulate)
    dy = read_array("dy", dy)
    conv = saved.conv
    dtype = common_type(**{"saved.conv": conv}, dy=dy)
    main, *second = [
        _restore_branch(state, names, gradients, dtype, saved._order)
        for state, names in zip(saved._branches, (_MAIN_NAMES, _SHORTCUT_NAMES), strict=False)
    ]
    dz = gradients.place("z", conv, conv.shape, dtype, saved._order) if saved._adds_z else None
    shortcut = second[0] if second else None
    dy = convert(dy, dtype)
    kernels_for(conv).resnet_unit_grad(main, shortcut, saved.mask, dy, dz, saved._options, gradients.accumulate)
    return gradients.deliver()


def input_names(saved: Saved) -> tuple[str, ...]:
    """The inputs that the forward call had, under their names in `wrt`."""
    if len(saved._branches) > 1:
        return _MAIN_NAMES + _SHORTCUT_NAMES
    return (*_MAIN_NAMES, "z") if saved._adds_z else _MAIN_NAMES


def _statistics_type(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _read_branch(
    owner: str,
    axes: int,
    x: Array,
    w: Array,
    bn: BatchNorm,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    dtype: DType,
    training: bool,
) -> Branch:
    if not isinstance(bn, BatchNorm):
        raise TypeError(f"{owner}bn is of type {type(bn).__name__}; expected a BatchNorm")
    window = read_window(axes, stride, padding, dilation, owner)
    scale = read_parameter(f"{owner}bn.scale", bn.scale)
    branch = Branch(window, read_int(f"{owner}groups", groups), convert(x, dtype), convert(w, dtype), scale)
    branch.bias = read_parameter(f"{owner}bn.bias", bn.bias)
    read_running = read_writable if training else read_parameter
    branch.running_mean = read_running(f"{owner}bn.mean", bn.mean)
    branch.running_var = read_running(f"{owner}bn.var", bn.var)
    return branch


def _allocate_state(branch: Branch, shape: Shape, order: Order, layout: int) -> SavedBranch:
    """The kernels want `conv` with its channels first or last in memory: whichever is nearer to `order`."""
    channel_axis = len(shape) - 1 if layout == CHANNELS_LAST else 1
    dense = tuple(range(len(shape)))
    if order is not None and (order[-1] == channel_axis) != (layout == CHANNELS_LAST):
        dense = other_layout_order(len(shape), layout)
    dtype = branch.x.dtype
    conv = branch.conv = allocate(branch.x, shape, dtype, dense)
    mean = branch.mean = allocate(conv, (shape[channel_axis],), _statistics_type(dtype))
    invstd = branch.invstd = allocate(conv, mean.shape, mean.dtype)
    return SavedBranch(branch, conv, mean, invstd, dense)


def _restore_branch(
    state: SavedBranch, names: tuple[str, str, str, str], gradients: Gradients, dtype: DType, order: Order
) -> Branch:
    x_name, w_name, scale_name, bias_name = names
    statistics = _statistics_type(dtype)
    branch = Branch(state.window, state.groups, convert(state.x, dtype), convert(state.w, dtype), state.scale)
    branch.conv = convert(state.conv_in_memory, dtype).transpose(state.axes)
    branch.mean = convert(state.mean, statistics)
    branch.invstd = convert(state.invstd, statistics)
    branch.dx = gradients.place(x_name, state.x, state.x.shape, dtype, order)
    branch.dw = gradients.place(w_name, state.x, state.w.shape, dtype)
    branch.dscale = gradients.place(scale_name, state.x, state.mean.shape, statistics)
    branch.dbias = gradients.place(bias_name, state.x, state.mean.shape, statistics)
    return branch
