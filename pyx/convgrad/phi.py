"""PaddlePaddle's kernels under their own names, for code that speaks Paddle's conventions.

Each function is a thin translation onto the ones in `convgrad`, and takes the same arrays. Arguments are in Paddle's
order, which differs between the convolutions.

``data_format`` and ``data_layout``
    ``NHWC`` and ``NDHWC`` both mean channels last, at any rank; ``NCHW``, ``NCDHW`` and ``AnyLayout`` mean first.
``paddings``
    One entry per spatial axis, or a before and an after entry for each.
``padding_algorithm``
    ``EXPLICIT``, ``VALID`` or ``SAME``. The last two ignore ``paddings``, and ``SAME`` resets the dilation to 1.
``wrt``
    The gradients wanted, under convgrad's names (``"x"``, ``"w"``) or the arguments' (``"input"``, ``"filter"``).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from convgrad import _paddle_conventions as _conventions
from convgrad._activations import ACTIVATIONS
from convgrad.ops import _arrays, _memory, _options, _results
from convgrad.ops import columns as _columns
from convgrad.ops import conv as _conv
from convgrad.ops import prelu as _prelu
from convgrad.ops import slices as _slices
from convgrad.ops import unit as _unit
from convgrad.ops import unit_parts as _unit_parts

if TYPE_CHECKING:
    from collections.abc import Sequence

    from convgrad.ops._saved import Saved
    from convgrad.ops._types import Array, ArrayInput, Ints, Names, Shape

__all__ = [
    "col2vol",
    "conv2d_grad",
    "conv3d_grad",
    "depthwise_conv2d_grad",
    "prelu_grad",
    "resnet_unit",
    "resnet_unit_grad",
    "slice_array_dense_grad",
    "slice_array_grad",
    "slice_grad",
    "vol2col",
]

_ACTIVATION_NAMES = {activation.code: name for name, activation in ACTIVATIONS.items()}
_DATA_FORMATS = {spelling.lower(): spelling for spelling in _conventions.DATA_FORMATS}
_CONV_ALIASES = {"input": "x", "filter": "w"}
_UNIT_ALIASES = {"filter_x": "w", "scale_x": "scale", "bias_x": "bias", "filter_z": "w_z"}


def conv2d_grad(
    input: ArrayInput,
    filter: ArrayInput,
    out_grad: ArrayInput,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
    *,
    wrt: str | Names = ("x", "w"),
) -> tuple[Array | None, Array | None]:
    """Return ``(input_grad, filter_grad)`` of a 2-D convolution, with None for what `wrt` leaves out."""
    options = _conv_options(strides, paddings, padding_algorithm, dilations, groups, data_format)
    return _conv_grad(2, input, filter, out_grad, options, wrt)


def depthwise_conv2d_grad(
    input: ArrayInput,
    filter: ArrayInput,
    out_grad: ArrayInput,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    groups: int,
    dilations: Ints,
    data_format: str,
    *,
    wrt: str | Names = ("x", "w"),
) -> tuple[Array | None, Array | None]:
    """Return ``(input_grad, filter_grad)`` of a depthwise 2-D convolution, with None for what `wrt` leaves out."""
    options = _conv_options(strides, paddings, padding_algorithm, dilations, groups, data_format)
    return _conv_grad(2, input, filter, out_grad, options, wrt)


def conv3d_grad(
    input: ArrayInput,
    filter: ArrayInput,
    out_grad: ArrayInput,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    groups: int,
    dilations: Ints,
    data_format: str,
    *,
    wrt: str | Names = ("x", "w"),
) -> tuple[Array | None, Array | None]:
    """Return ``(input_grad, filter_grad)`` of a 3-D convolution, with None for what `wrt` leaves out."""
    options = _conv_options(strides, paddings, padding_algorithm, dilations, groups, data_format)
    return _conv_grad(3, input, filter, out_grad, options, wrt)


def vol2col(
    vol: ArrayInput, dilations: Ints, strides: Ints, paddings: Ints, col: Array, data_layout: str = "NCHW"
) -> Array:
    """Fill `col`, ``[C, kd, kh, kw, od, oh, ow]``, from `vol`, and return it. Its shape gives the kernel."""
    shape = _arrays.read_writable("col", col).shape
    if len(shape) not in (7, 8):
        raise ValueError(f"col has shape {shape}; expected [C, kd, kh, kw, od, oh, ow]")
    layout = _layout("data_layout", data_layout)
    return _columns.vol2col(
        vol, shape[-6:-3], stride=strides, padding=paddings, dilation=dilations, layout=layout, out=col
    )


def col2vol(
    col: ArrayInput, dilations: Ints, strides: Ints, paddings: Ints, vol: Array, data_layout: str = "NCHW"
) -> Array:
    """Overwrite `vol` with the folded sum of `col`, and return it."""
    shape = _arrays.read_writable("vol", vol).shape
    if len(shape) not in (4, 5):
        raise ValueError(f"vol has shape {shape}; expected a channel axis and three spatial axes")
    layout = _layout("data_layout", data_layout)
    size = shape[-4:-1] if layout == "channels_last" else shape[-3:]
    return _columns.col2vol(col, size, stride=strides, padding=paddings, dilation=dilations, layout=layout, out=vol)


def slice_grad(
    input: ArrayInput,
    out_grad: ArrayInput,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    infer_flags: Ints = (),
    decrease_axis: Ints = (),
) -> Array:
    """Return the gradient of ``input[starts:ends]`` on `axes`.

    The length-1 axes in `decrease_axis` are missing from `out_grad`; if all are, it is 0-D or has one element.
    `ends` and `infer_flags` are not needed, since the extent is that of `out_grad`.
    """
    shape = _arrays.read_array("input", input).shape
    grad = _arrays.read_array("out_grad", out_grad)
    sliced = _read_axes("axes", axes, len(shape))
    dropped = _read_axes("decrease_axis", decrease_axis, len(shape))
    offsets = _options.read_ints("starts", starts)
    if len(offsets) != len(sliced):
        raise ValueError(f"starts has {len(offsets)} entries; expected {len(sliced)}, one per entry of axes")
    if len(dropped) == len(shape) and grad.size == 1:
        grad = grad.reshape(())
    if grad.ndim + len(dropped) != len(shape):
        raise ValueError(
            f"out_grad has shape {grad.shape}; expected {len(shape) - len(dropped)} axes, "
            f"for input of shape {shape} and decrease_axis {dropped}"
        )
    extents = np.expand_dims(np.broadcast_to(False, grad.shape), dropped).shape
    index = [slice(None)] * len(shape)
    for axis, offset in zip(sliced, offsets, strict=True):
        start = _clamp_start(offset, shape[axis])
        index[axis] = slice(start, start + extents[axis])
    if extents != tuple(len(range(length)[cut]) for length, cut in zip(shape, index, strict=True)):
        raise ValueError(
            f"out_grad has shape {grad.shape}; expected a slice of input, of shape {shape}, "
            f"from {offsets} on axes {sliced}"
        )
    return _slices.slice_grad(grad.reshape(extents), shape, tuple(index))


def slice_array_grad(
    input: Sequence[ArrayInput], out_grad: Sequence[ArrayInput], starts: Ints, ends: Ints
) -> list[Array]:
    """Return new arrays shaped like those of `input`: the list `out_grad` from slot ``starts[0]`` on, else zeros."""
    length, count = len(_slices.read_list("input", input)), len(_slices.read_list("out_grad", out_grad))
    offsets = _options.read_ints("starts", starts)
    if not offsets:
        raise ValueError("starts is empty; expected the first slot")
    start = _clamp_start(offsets[0], length)
    if count > 0 and start + count > length:
        raise IndexError(f"out_grad fills slots {start} to {start + count - 1}; expected them within input's {length}")
    return _slices.slice_array_grad(out_grad, input, slice(start, start + count))


def slice_array_dense_grad(input: Sequence[ArrayInput], out_grad: ArrayInput, starts: Ints) -> list[Array]:
    """Return new arrays shaped like those of `input`: the array `out_grad` in slot ``starts[0]``, else zeros."""
    return slice_array_grad(input, [out_grad], starts, ())


def prelu_grad(
    x: ArrayInput,
    alpha: ArrayInput,
    out_grad: ArrayInput,
    data_format: str,
    mode: str,
    *,
    wrt: str | Names = ("x", "alpha"),
) -> tuple[Array | None, Array | None]:
    """Return ``(x_grad, alpha_grad)``, with None for what `wrt` leaves out.

    `mode` is ``"all"``, ``"channel"`` or ``"element"``.
    """
    names = _results.read_wrt(wrt, ("x", "alpha"))
    layout = _layout("data_format", data_format)
    x = _arrays.read_array("x", x)
    if x.size == 0:
        _options.read_choice("mode", mode, {"all": 0, "channel": 0, "element": 0})
        dtype = _arrays.common_type(x=x, out_grad=_arrays.read_array("out_grad", out_grad))
        shapes = {"x": x.shape, "alpha": _arrays.read_parameter("alpha", alpha).shape}
        grads = tuple(_memory.allocate(x, shapes[name], dtype, zeroed=True) for name in names)
    else:
        grads = _prelu.prelu_grad(x, alpha, out_grad, mode=mode, layout=layout, wrt=names)
    found = dict(zip(names, grads, strict=True))
    return found.get("x"), found.get("alpha")


class _UnitFields(NamedTuple):
    out: Array
    bit_mask: Array | None
    conv_x: Array
    saved_mean_x: Array
    saved_invstd_x: Array
    running_mean_x: Any
    running_var_x: Any
    conv_z: Array | None
    saved_mean_z: Array | None
    saved_invstd_z: Array | None
    running_mean_z: Any
    running_var_z: Any


class _UnitResult(_UnitFields):
    """The named tuple that `resnet_unit` returns. Outside its fields it carries what the gradient needs."""

    _saved: Saved
    _vector_shapes: dict[str, Shape]  # of the batch-norm arrays as they were passed, by name in `wrt`
    _filters_channels_last: dict[str, bool]


def resnet_unit(
    x: ArrayInput,
    filter_x: ArrayInput,
    scale_x: ArrayInput,
    bias_x: ArrayInput,
    mean_x: ArrayInput,
    var_x: ArrayInput,
    z: ArrayInput | None = None,
    filter_z: ArrayInput | None = None,
    scale_z: ArrayInput | None = None,
    bias_z: ArrayInput | None = None,
    mean_z: ArrayInput | None = None,
    var_z: ArrayInput | None = None,
    stride: int = 1,
    stride_z: int = 1,
    padding: int = 0,
    dilation: int = 1,
    group: int = 1,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NHWC",
    fuse_add: bool = False,
    has_shortcut: bool = False,
    use_global_stats: bool = False,
    is_test: bool = False,
    use_addto: bool = False,
    act_type: str = "relu",
) -> _UnitResult:
    """Run the fused unit: convolution, batch norm, an optional residual, and an optional ReLU.

    Filters are ``[C_out, kh, kw, C]`` under ``NHWC`` (or ``[C_out, C, 1, 1]`` where that reading does not fit) and
    ``[C_out, C, kh, kw]`` under ``NCHW``. Batch-norm arrays have one element per output channel, in any shape.
    `fuse_add` adds `z`. `has_shortcut` overrides it and adds ``BN(conv(z, filter_z))``, with the same `padding`,
    `dilation` and `group`. With neither, `z` is ignored. `is_test` or `use_global_stats` normalises with the running
    statistics and leaves them alone; otherwise they are updated in place, with the unbiased variance. `act_type` is
    ``"relu"`` or ``""``. `use_addto` has no effect.

    Returns
    -------
    named tuple
        ``out, bit_mask, conv_x, saved_mean_x, saved_invstd_x, running_mean_x, running_var_x``, then the last five
        for ``z``, which are None without a shortcut. Pass it to `resnet_unit_grad`.
    """
    layout = _layout("data_format", data_format)
    _options.read_choice("act_type", act_type, dict.fromkeys(_conventions.UNIT_ACTIVATIONS))
    has_shortcut = _options.read_flag("has_shortcut", has_shortcut)
    uses_z = _options.read_flag("fuse_add", fuse_add) | has_shortcut
    frozen = _conventions.is_unit_frozen(
        _options.read_flag("is_test", is_test), _options.read_flag("use_global_stats", use_global_stats)
    )
    group = _options.read_int("group", group)

    x = _arrays.read_array("x", x)
    z = _arrays.read_array("z", z) if uses_z else None
    w, moved = _read_filter("filter_x", filter_x, x, group, layout)
    w_z, moved_z = None, False
    vectors = _read_batch_norm("x", scale_x, bias_x, mean_x, var_x, frozen)
    if has_shortcut and z is not None:
        w_z, moved_z = _read_filter("filter_z", filter_z, z, group, layout)
        vectors |= _read_batch_norm("z", scale_z, bias_z, mean_z, var_z, frozen)
    flat, copied = _flatten(vectors, frozen, {"x": x, "z": z, "filter_x": w, "filter_z": w_z})
    bn = _unit_parts.BatchNorm(flat["scale_x"], flat["bias_x"], flat["mean_x"], flat["var_x"])
    shortcut = None
    if w_z is not None:
        bn_z = _unit_parts.BatchNorm(flat["scale_z"], flat["bias_z"], flat["mean_z"], flat["var_z"])
        shortcut = _unit_parts.Shortcut(w_z, bn_z, stride_z, padding, dilation, group)

    y, saved = _unit.resnet_unit(
        x,
        w,
        bn,
        z=z,
        shortcut=shortcut,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=group,
        act=_ACTIVATION_NAMES[_conventions.unit_activation(act_type.encode())],
        mode="frozen" if frozen else "train",
        momentum=momentum,
        eps=epsilon,
        layout=layout,
    )
    for name in copied:
        _copy(flat[name].reshape(vectors[name].shape), vectors[name])
    running = mean_x, var_x, *((mean_z, var_z) if has_shortcut else (None, None))
    result = _unit_result(y, saved, vectors, running)
    result._filters_channels_last = {"w": moved, "w_z": moved_z}
    return result


def _flatten(vectors: dict[str, Array], frozen: bool, others: dict[str, Any]) -> tuple[dict[str, Array], list[str]]:
    """The batch-norm arrays with one axis, and the names of those that will be updated in a copy."""
    flat = {name: array.reshape(-1) for name, array in vectors.items()}
    # Running statistics with no flat view are updated in a copy, whose original the core cannot check.
    updated = [] if frozen else [name for name in vectors if name.startswith(("mean", "var"))]
    copied = [name for name in updated if not np.may_share_memory(_addresses(vectors[name]), _addresses(flat[name]))]
    for name in copied:
        _expect_own_memory(name, vectors[name], others | vectors)
    return flat, copied


def _unit_result(y: Array, saved: Saved, vectors: dict[str, Array], running: tuple[Any, ...]) -> _UnitResult:
    statistics = saved.mean, saved.invstd, saved.mean_z, saved.invstd_z
    shaped: list[Any] = [None if array is None else array.reshape(vectors["scale_x"].shape) for array in statistics]
    of_x, of_z = (saved.conv, *shaped[:2], *running[:2]), (saved.conv_z, *shaped[2:], *running[2:])
    result = _UnitResult._make([y, saved.mask, *of_x, *of_z])
    result._saved = saved
    result._vector_shapes = {_UNIT_ALIASES.get(name, name): array.shape for name, array in vectors.items()}
    return result


@overload
def resnet_unit_grad(result: _UnitResult, out_grad: ArrayInput, wrt: str) -> Array: ...
@overload
def resnet_unit_grad(result: _UnitResult, out_grad: ArrayInput, wrt: Names | None = ...) -> tuple[Array, ...]: ...
def resnet_unit_grad(
    result: _UnitResult, out_grad: ArrayInput, wrt: str | Names | None = None
) -> Array | tuple[Array, ...]:
    """Return the gradients of `resnet_unit`, each in the shape and axis order of the array that was passed.

    `result` is what `resnet_unit` returned. `wrt` is as for `convgrad.resnet_unit_grad`: by default every input that
    the call had, in the order ``"x", "w", "scale", "bias", "z", "w_z", "scale_z", "bias_z"``.
    """
    if not isinstance(result, _UnitResult) or not hasattr(result, "_saved"):
        raise TypeError(f"result is of type {type(result).__name__}; expected the very tuple that resnet_unit returned")
    known = _unit.input_names(result._saved)
    names = known if wrt is None else _read_wrt(wrt, known, _UNIT_ALIASES)
    grads = []
    for name, grad in zip(names, _unit.resnet_unit_grad(result._saved, out_grad, wrt=names), strict=True):
        if result._filters_channels_last.get(name):
            grads.append(_copy(grad.transpose((0, *range(2, grad.ndim), 1))))
        else:
            grads.append(grad.reshape(result._vector_shapes[name]) if name in result._vector_shapes else grad)
    return grads[0] if isinstance(wrt, str) else tuple(grads)


def _layout(name: str, value: str) -> str:
    """Paddle's spellings in any case, and convgrad's."""
    spelling = _DATA_FORMATS.get(value.lower()) if isinstance(value, str) else None
    layout = _conventions.layout_of(spelling.encode()) if spelling else _options.read_layout(value, name)
    return "channels_last" if layout == _options.CHANNELS_LAST else "channels_first"


def _read_wrt(wrt: str | Names, known: tuple[str, ...], aliases: dict[str, str]) -> tuple[str, ...]:
    given = _results.read_wrt(wrt, known + tuple(alias for alias, name in aliases.items() if name in known))
    return _results.read_wrt([aliases.get(name, name) for name in given], known)


def _conv_options(
    strides: Ints, paddings: Ints, padding_algorithm: str, dilations: Ints, groups: int, data_format: str
) -> dict[str, Any]:
    algorithm = padding_algorithm.upper() if isinstance(padding_algorithm, str) else padding_algorithm
    _options.read_choice("padding_algorithm", algorithm, dict.fromkeys(_conventions.PADDING_ALGORITHMS))
    rule = _conventions.padding_rule(algorithm.encode())
    return {
        "stride": strides,
        "padding": paddings if rule["uses_paddings"] else "same" if rule["is_same"] else "valid",
        "dilation": dilations if rule["uses_dilations"] else 1,
        "groups": groups,
        "layout": _layout("data_format", data_format),
    }


def _conv_grad(
    axes: int, input: ArrayInput, filter: ArrayInput, out_grad: ArrayInput, options: dict[str, Any], wrt: str | Names
) -> tuple[Array | None, Array | None]:
    names = _read_wrt(wrt, ("x", "w"), _CONV_ALIASES)
    x, w = _arrays.read_array("input", input), _arrays.read_array("filter", filter)
    dy = _arrays.read_array("out_grad", out_grad)
    if x.ndim != axes + 2:
        raise ValueError(f"input has shape {x.shape}; expected a batch, a channel and {axes} spatial axes")
    if x.size == 0:
        dtype = _arrays.common_type(input=x, filter=w, out_grad=dy)
        grads = tuple(_memory.allocate(x, x.shape if name == "x" else w.shape, dtype, zeroed=True) for name in names)
    else:
        grads = _conv.conv_grad(x, w, dy, wrt=names, **options)
    found = dict(zip(names, grads, strict=True))
    return found.get("x"), found.get("w")


def _read_axes(name: str, value: Ints, rank: int) -> tuple[int, ...]:
    given = _options.read_ints(name, value)
    if not all(-rank <= axis < rank for axis in given) or len({axis % rank for axis in given}) != len(given):
        raise ValueError(f"{name} is {given}; expected distinct axes of input, which has {rank}")
    return tuple(axis % rank for axis in given)


def _clamp_start(start: int, length: int) -> int:
    return max(start + length, 0) if start < 0 else start


def _read_filter(name: str, value: ArrayInput | None, image: Array, group: int, layout: str) -> tuple[Array, bool]:
    """A view in convgrad's axis order, and whether the channel axis had to move for that."""
    w = _arrays.read_array(name, value)
    if layout == "channels_first" or w.ndim < 3 or image.ndim < 3:
        return w, False
    channels = image.shape[-1]
    order = _conventions.unit_filter_order(w.shape[1], w.shape[-1], set(w.shape[2:]) == {1}, group, channels)
    if order == _conventions.FilterOrder.OUT_TAPS_IN:
        return w.transpose((0, w.ndim - 1, *range(1, w.ndim - 1))), True
    if order == _conventions.FilterOrder.OUT_IN_TAPS:
        return w, False
    raise ValueError(
        f"{name} has shape {w.shape}; expected [C_out, kh, kw, C] or [C_out, C, 1, 1], "
        f"where C times group ({group}) is the {channels} channels of its input"
    )


def _read_batch_norm(
    branch: str, scale: object, bias: object, mean: object, var: object, frozen: bool
) -> dict[str, Array]:
    """The four arrays in the shapes they were passed in, by argument name."""
    read_running = _arrays.read_array if frozen else _arrays.read_writable
    parameters = {f"scale_{branch}": scale, f"bias_{branch}": bias}
    running = {f"mean_{branch}": mean, f"var_{branch}": var}
    return {
        **{name: _arrays.read_array(name, value) for name, value in parameters.items()},
        **{name: read_running(name, value) for name, value in running.items()},
    }


def _expect_own_memory(name: str, array: Array, arguments: dict[str, Array | None]) -> None:
    offsets = np.tensordot(array.strides, np.indices(array.shape), 1)
    if np.unique(offsets).size != array.size:
        raise ValueError(f"{name} has elements that overlap in memory; expected each to have its own place")
    for other_name, other in arguments.items():
        if other_name != name and other is not None and np.shares_memory(_addresses(array), _addresses(other)):
            raise ValueError(f"{name} shares memory with {other_name}; expected running statistics to overlap nothing")


def _addresses(array: Any) -> Array:
    """Stands for the array in NumPy's overlap tests, on either device."""
    return array._outline() if _arrays.is_on_gpu(array) else array  # type: ignore[no-any-return]


def _copy(source: Array, target: Array | None = None) -> Array:
    """Into `target` or a new C-contiguous array, on either device."""
    return _slices.slice_grad(source, source.shape, ..., out=target)
