"""The fused ResNet unit and its gradients."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

from convgrad._bind import unit as binding
from convgrad._bind.conv import conv_shape
from convgrad.ops._arrays import common_type, convert, read_array, read_parameter, read_writable
from convgrad.ops._memory import Order, allocate, is_channels_last, memory_order, other_layout_order
from convgrad.ops._norm_options import MASK_TYPE, NormOptions, read_running, statistics_type
from convgrad.ops._options import CHANNELS_LAST, count_spatial_axes, read_int, read_window, shown
from convgrad.ops._results import Gradients, read_out
from convgrad.ops._saved import Branch, Saved, SavedBranch
from convgrad.ops._types import Array, ArrayInput, ConvKeywords, DType, Ints, Names, Outs, Padding, Shape
from convgrad.ops.unit_parts import BatchNorm, Shortcut

_MAIN_NAMES = ("x", "w", "scale", "bias")
_SHORTCUT_NAMES = ("z", "w_z", "scale_z", "bias_z")
_STATE_NAMES = (("conv", "mean", "invstd"), ("conv_z", "mean_z", "invstd_z"))


class _Keywords(ConvKeywords, total=False):
    z: ArrayInput | None
    shortcut: Shortcut | None
    act: str | None
    slope: float
    momentum: float
    eps: float
    out: Array | None
    state: Mapping[str, Array] | None


@overload
def resnet_unit(
    x: ArrayInput, w: ArrayInput, bn: BatchNorm, *, mode: Literal["train", "frozen"] = ..., **kw: Unpack[_Keywords]
) -> tuple[Array, Saved]: ...
@overload
def resnet_unit(
    x: ArrayInput, w: ArrayInput, bn: BatchNorm, *, mode: Literal["infer"], **kw: Unpack[_Keywords]
) -> tuple[Array, None]: ...
@overload
def resnet_unit(
    x: ArrayInput, w: ArrayInput, bn: BatchNorm, *, mode: str, **kw: Unpack[_Keywords]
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
    slope: float = 0.01,
    mode: str = "train",
    momentum: float = 0.9,
    eps: float = 1e-5,
    layout: str = "channels_first",
    algorithm: str = "auto",
    out: Array | None = None,
    state: Mapping[str, Array] | None = None,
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
    act, slope
        As for `normalize`.
    mode : {"train", "frozen", "infer"}
        ``"train"`` normalises with the batch's mean and biased variance, and updates ``bn.mean`` and ``bn.var`` in
        place. The other two normalise with those running statistics and leave them alone.
    momentum : float
        ``running = momentum * running + (1 - momentum) * batch``, with the unbiased variance. This is one minus
        PyTorch's momentum.
    eps : float
        Added to the variance.
    state : dict of arrays, optional
        Receives what `saved` holds, in place of new arrays: one entry for each of its attributes that is not None,
        under the rules of `out`. ``"conv"`` and ``"conv_z"`` are dense, both channels first or both last in memory.
        ``"mask"`` is ``ceil(y.size / 8)`` uint8. See `resnet_unit_saved`.

    Returns
    -------
    y : ndarray
        In the layout and memory order of `x`.
    saved
        For `resnet_unit_grad`; None in ``"infer"``. It has ``conv``, ``mean`` and ``invstd``, the same three with
        ``_z`` for a shortcut, ``mask`` and ``unpack_mask()``. The operands must stay unchanged while it is in use.
    """
    options = NormOptions.read(momentum, eps, mode, act, slope, layout, algorithm)
    layout_code = options.layout
    branches, added, order = _read_operands(x, w, bn, z, shortcut, (stride, padding, dilation, groups), layout_code)
    main, second = branches[0], None
    _read_batch_norm("", main, bn, mode)
    if shortcut is not None:
        second = branches[1]
        _read_batch_norm("shortcut.", second, shortcut.bn, mode)

    shape = conv_shape(main.x, main.w, (main.window, main.groups, layout_code, 0, False, 0))
    y = allocate(main.x, shape, main.x.dtype, order) if out is None else read_out(out, main.x.dtype)
    mask = saved = None
    if mode != "infer":
        if state is None:
            arrays = _allocate_state(branches, shape, order, options)
        else:
            _expect_state(state, len(branches), options)
            arrays = {name: read_writable(f'state["{name}"]', array) for name, array in state.items()}
        main.added = added if options.activation.needs_input else None
        saved = _assemble(branches, arrays, added is not None, order, options)
        mask = saved.mask
    elif state is not None:
        raise ValueError('state is given in mode "infer", which saves nothing; expected None')
    binding.resnet_unit(main, second, added, y, mask, options)
    return (y if out is None else out), saved


def resnet_unit_saved(
    x: ArrayInput,
    w: ArrayInput,
    bn: BatchNorm,
    state: Mapping[str, ArrayInput],
    *,
    z: ArrayInput | Shape | None = None,
    shortcut: Shortcut | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    act: str | None = "relu",
    slope: float = 0.01,
    mode: str = "train",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Saved:
    """Rebuild the `saved` of a `resnet_unit` call from its arrays, for a framework that keeps only arrays.

    Nothing is computed or written.

    Parameters
    ----------
    x, w, bn, z, shortcut, stride, padding, dilation, groups, act, slope, mode, layout, algorithm
        As in that call, or copies. Only the ``scale`` of a batch norm is read, so its other arrays may be None. A `z`
        without a shortcut may be given as its shape. But ``"silu"``, ``"hardswish"`` and ``"gelu"`` read that `z` and
        the ``bias`` too.
    state : dict of arrays
        The attributes of that call's `saved` that are not None, by name, or copies. A copy of ``conv`` or ``conv_z``
        must keep its memory order, which the bits of ``mask`` follow.

    Returns
    -------
    saved
        For `resnet_unit_grad`.
    """
    options = NormOptions.read(0.0, 0.0, mode, act, slope, layout, algorithm)  # the gradient needs no momentum or eps
    if mode == "infer":
        raise ValueError('mode is "infer", which saves nothing; expected "train" or "frozen"')
    adds_z, geometry = z is not None and shortcut is None, (stride, padding, dilation, groups)
    if adds_z and options.activation.needs_input and isinstance(z, tuple):
        raise TypeError(f"z is a shape; expected the array, which the gradient of {act!r} reads")
    read = None if adds_z and not options.activation.needs_input else z
    branches, added, order = _read_operands(x, w, bn, read, shortcut, geometry, options.layout)
    if options.activation.needs_input:
        branches[0].added, branches[0].bias = added, read_parameter("bn.bias", bn.bias)
        if shortcut is not None:
            branches[1].bias = read_parameter("shortcut.bn.bias", shortcut.bn.bias)
    _expect_state(state, len(branches), options)
    arrays = {name: read_array(f'state["{name}"]', array) for name, array in state.items()}
    return _assemble(branches, arrays, adds_z, order, options)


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
    binding.resnet_unit(main, shortcut, dz, dy, saved.mask, saved._options, True, gradients.accumulate)
    return gradients.deliver()


def input_names(saved: Saved) -> tuple[str, ...]:
    """The inputs that the forward call had, under their names in `wrt`."""
    if len(saved._branches) > 1:
        return _MAIN_NAMES + _SHORTCUT_NAMES
    return (*_MAIN_NAMES, "z") if saved._adds_z else _MAIN_NAMES


def _read_operands(
    x: Any, w: Any, bn: BatchNorm, z: Any, shortcut: Shortcut | None, geometry: tuple[Any, ...], layout: int
) -> tuple[list[Branch], Array | None, Order]:
    """The branches, a `z` that is added as it is, and the memory order of image results."""
    if shortcut is not None and not isinstance(shortcut, Shortcut):
        raise TypeError(f"shortcut is of type {type(shortcut).__name__}; expected a Shortcut or None")
    if shortcut is not None and z is None:
        raise ValueError("z is None; expected the input of the shortcut")
    x, w = read_array("x", x), read_array("w", w)
    z = None if z is None else read_array("z", z)
    w_z = None if shortcut is None else read_array("shortcut.w", shortcut.w)
    dtype = common_type(x=x, w=w, z=z, **{"shortcut.w": w_z})
    axes = count_spatial_axes("x", x.shape)
    order = memory_order(x, layout)
    main = _read_branch("", axes, x, w, bn, geometry, dtype)
    if shortcut is None or w_z is None:
        return [main], None if z is None else convert(z, dtype), order
    geometry = shortcut.stride, shortcut.padding, shortcut.dilation, shortcut.groups
    return [main, _read_branch("shortcut.", axes, z, w_z, shortcut.bn, geometry, dtype)], None, order


def _read_branch(
    owner: str, axes: int, x: Array, w: Array, bn: BatchNorm, geometry: tuple[Any, ...], dtype: DType
) -> Branch:
    if not isinstance(bn, BatchNorm):
        raise TypeError(f"{owner}bn is of type {type(bn).__name__}; expected a BatchNorm")
    stride, padding, dilation, groups = geometry
    window = read_window(axes, stride, padding, dilation, owner)
    scale = read_parameter(f"{owner}bn.scale", bn.scale)
    return Branch(window, read_int(f"{owner}groups", groups), convert(x, dtype), convert(w, dtype), scale)


def _read_batch_norm(owner: str, branch: Branch, bn: BatchNorm, mode: str) -> None:
    """Adds the arrays that only the forward pass needs."""
    branch.bias = read_parameter(f"{owner}bn.bias", bn.bias)
    branch.running_mean, branch.running_var = read_running(f"{owner}bn", bn, mode)


def _expect_state(state: Any, branches: int, options: NormOptions) -> None:
    names = [name for group in _STATE_NAMES[:branches] for name in group] + (
        ["mask"] if options.activation.saves_mask else []
    )
    if not isinstance(state, Mapping):
        raise TypeError(f"state is of type {type(state).__name__}; expected a dict of the arrays {names}")
    if set(state) != set(names):
        raise ValueError(f"state has the entries {shown(list(state))}; expected {names}")


def _allocate_state(branches: list[Branch], shape: Shape, order: Order, options: NormOptions) -> dict[str, Array]:
    """The kernels want `conv` with its channels first or last in memory: whichever is nearer to `order`."""
    layout = options.layout
    channel_axis = len(shape) - 1 if layout == CHANNELS_LAST else 1
    dense = None
    if is_channels_last(order, layout) != (layout == CHANNELS_LAST):
        dense = other_layout_order(len(shape), layout)
    x, arrays = branches[0].x, {}
    for conv, *statistics in _STATE_NAMES[: len(branches)]:
        arrays[conv] = allocate(x, shape, x.dtype, dense)
        for name in statistics:
            arrays[name] = allocate(x, (shape[channel_axis],), statistics_type(x.dtype))
    if options.activation.saves_mask:
        arrays["mask"] = allocate(x, ((arrays["conv"].size + 7) // 8,), MASK_TYPE)
    return arrays


def _assemble(
    branches: list[Branch], arrays: dict[str, Array], adds_z: bool, order: Order, options: NormOptions
) -> Saved:
    """Hands the branches their state. The core checks its shapes, types and strides."""
    states = []
    for branch, names in zip(branches, _STATE_NAMES, strict=False):
        branch.conv, branch.mean, branch.invstd = conv, mean, invstd = [arrays[name] for name in names]
        rank = branch.x.ndim
        if conv.ndim != rank:
            raise ValueError(f'state["{names[0]}"] has shape {conv.shape}; expected that of the unit\'s output')
        dense = tuple(range(rank)) if conv.flags.c_contiguous else other_layout_order(rank, options.layout)
        states.append(SavedBranch(branch, conv, mean, invstd, dense))
    return Saved(states, arrays.get("mask"), adds_z, order, options)


def _restore_branch(
    state: SavedBranch, names: tuple[str, str, str, str], gradients: Gradients, dtype: DType, order: Order
) -> Branch:
    x_name, w_name, scale_name, bias_name = names
    statistics = statistics_type(dtype)
    branch = Branch(state.window, state.groups, convert(state.x, dtype), convert(state.w, dtype), state.scale)
    branch.bias, branch.added = state.bias, None if state.added is None else convert(state.added, dtype)
    branch.conv = convert(state.conv_in_memory, dtype).transpose(state.axes)
    branch.mean = convert(state.mean, statistics)
    branch.invstd = convert(state.invstd, statistics)
    branch.dx = gradients.place(x_name, state.x, state.x.shape, dtype, order)
    branch.dw = gradients.place(w_name, state.x, state.w.shape, dtype)
    branch.dscale = gradients.place(scale_name, state.x, state.mean.shape, statistics)
    branch.dbias = gradients.place(bias_name, state.x, state.mean.shape, statistics)
    return branch
