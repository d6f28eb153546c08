"""Batch, group and instance normalisation, with an added input and an activation."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, Unpack, overload

from convgrad._bind import normalize as binding
from convgrad.ops._arrays import common_type, convert, read_array, read_parameter
from convgrad.ops._memory import Order, allocate, inverse, is_channels_last, memory_order, other_layout_order
from convgrad.ops._norm_options import MASK_TYPE, NormOptions, read_running, statistics_type
from convgrad.ops._options import CHANNELS_LAST, read_int
from convgrad.ops._results import Gradients, read_out
from convgrad.ops._saved import NO_MASK, unpack_rows
from convgrad.ops._types import Array, ArrayInput, Names, Outs
from convgrad.ops.unit_parts import BatchNorm, GroupNorm


@dataclass
class _Norm:
    """The fields of convgrad_norm."""

    groups: int
    x: Array
    scale: Array | None
    bias: Array | None
    running_mean: Array | None = None
    running_var: Array | None = None
    mean: Array | None = None
    invstd: Array | None = None
    dx: Array | None = None
    dscale: Array | None = None
    dbias: Array | None = None
    w = conv = dw = None  # a unit's branch has these too


@dataclass(frozen=True, eq=False, repr=False)
class SavedNorm:
    """What `normalize` keeps for `normalize_grad`. It can be used more than once.

    It refers to the operands, which must stay unchanged until the gradient is taken, but not to the output.

    Attributes
    ----------
    mean, invstd : ndarray
        What each channel was normalised with; for a `GroupNorm` each image and group, as ``[N, groups]``.
    mask : ndarray or None
        One bit per output, in a private order; None without a ReLU of some kind.
    """

    mean: Array
    invstd: Array
    mask: Array | None
    _norm: _Norm
    _z: Array | None  # only if the gradient reads it
    _names: tuple[str, ...]
    _order: Order
    _options: NormOptions

    def unpack_mask(self) -> Array:
        """Where the activation's derivative is 1, which for ReLU is ``y > 0``, as a new bool array."""
        if self.mask is None:
            raise ValueError(NO_MASK)
        x, layout = self._norm.x, self._options.layout
        order = None
        if is_channels_last(self._order, layout) != (layout == CHANNELS_LAST):
            order = other_layout_order(x.ndim, layout)
        images = max(len(x), 1) if self._norm.groups else 1
        flags = unpack_rows(self.mask, images, x.size // images)
        return (
            flags.reshape(x.shape)
            if order is None
            else flags.reshape([x.shape[a] for a in order]).transpose(inverse(order))
        )


class _Keywords(TypedDict, total=False):
    z: ArrayInput | None
    act: str | None
    slope: float
    momentum: float
    eps: float
    layout: str
    out: Array | None


@overload
def normalize(
    x: ArrayInput, norm: BatchNorm | GroupNorm, *, mode: Literal["train", "frozen"] = ..., **kw: Unpack[_Keywords]
) -> tuple[Array, SavedNorm]: ...
@overload
def normalize(
    x: ArrayInput, norm: BatchNorm | GroupNorm, *, mode: Literal["infer"], **kw: Unpack[_Keywords]
) -> tuple[Array, None]: ...
@overload
def normalize(
    x: ArrayInput, norm: BatchNorm | GroupNorm, *, mode: str, **kw: Unpack[_Keywords]
) -> tuple[Array, SavedNorm | None]: ...
def normalize(
    x: ArrayInput,
    norm: BatchNorm | GroupNorm,
    *,
    z: ArrayInput | None = None,
    act: str | None = None,
    slope: float = 0.01,
    mode: str = "train",
    momentum: float = 0.9,
    eps: float = 1e-5,
    layout: str = "channels_first",
    out: Array | None = None,
) -> tuple[Array, SavedNorm | None]:
    """Compute ``y = act(norm(x) + z)``.

    Parameters
    ----------
    x : array
        A batch, with a channel axis and 0 to 3 spatial axes.
    norm : BatchNorm or GroupNorm
    z : array, optional
        Shaped like `x`.
    act : {None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu"}
        With PyTorch's values and derivatives. GELU is the exact one.
    slope : float
        Of ``"leaky_relu"`` below 0.
    mode, momentum, eps
        As for `resnet_unit`. A `GroupNorm` uses each image's own statistics in every mode.
    layout, out
        See ``help(convgrad)``.

    Returns
    -------
    y : ndarray
        In the layout and memory order of `x`.
    saved
        For `normalize_grad`; None in ``"infer"``. It has ``mean``, ``invstd``, ``mask`` and ``unpack_mask()``. The
        operands must stay unchanged while it is in use.
    """
    options = NormOptions.read(momentum, eps, mode, act, slope, layout, "auto")
    x, z = read_array("x", x), None if z is None else read_array("z", z)
    dtype = common_type(x=x, z=z)
    order = memory_order(x, options.layout)
    x, z = convert(x, dtype), None if z is None else convert(z, dtype)
    given = _read_norm(x, norm, mode)
    y = allocate(x, x.shape, dtype, order) if out is None else read_out(out, dtype)
    saved = None if mode == "infer" else _allocate_state(given, z, order, options)
    mask = None if saved is None else saved.mask
    binding.normalize(given, z, y, None, mask, options, is_channels_last(order, options.layout))
    return (y if out is None else out), saved


@overload
def normalize_grad(
    saved: SavedNorm, dy: ArrayInput, *, wrt: str, out: Array | None = ..., accumulate: bool = ...
) -> Array: ...
@overload
def normalize_grad(
    saved: SavedNorm, dy: ArrayInput, *, wrt: Names | None = ..., out: Outs | None = ..., accumulate: bool = ...
) -> tuple[Array, ...]: ...
def normalize_grad(
    saved: SavedNorm,
    dy: ArrayInput,
    *,
    wrt: str | Names | None = None,
    out: Array | Outs | None = None,
    accumulate: bool = False,
) -> Array | tuple[Array, ...]:
    """Take the gradients of `normalize`, given the gradient `dy` of its output.

    Parameters
    ----------
    saved
        The second result of `normalize`, in mode ``"train"`` or ``"frozen"``.
    dy : array
        Shaped like its output.
    wrt : str or tuple of str, optional
        The default is every input that the call had, in this order: ``"x", "scale", "bias", "z"``.
    out, accumulate
        See ``help(convgrad)``.

    Returns
    -------
    ndarray, or a tuple in the order of `wrt`
        The gradients of the scale and the bias are float32, or float64 for float64 data.
    """
    if not isinstance(saved, SavedNorm):
        raise TypeError(
            f"saved is of type {type(saved).__name__}; "
            'expected the second result of normalize in mode "train" or "frozen"'
        )
    gradients = Gradients(saved._names if wrt is None else wrt, saved._names, out, accumulate)
    x, dy, order, options = saved._norm.x, read_array("dy", dy), saved._order, saved._options
    dtype = common_type(x=x, dy=dy)
    wide, channels = statistics_type(dtype), (_count_channels(x, options),)
    given = replace(
        saved._norm,
        x=convert(x, dtype),
        mean=convert(saved.mean, wide),
        invstd=convert(saved.invstd, wide),
        dx=gradients.place("x", x, x.shape, dtype, order),
        dscale=gradients.place("scale", x, channels, wide),
        dbias=gradients.place("bias", x, channels, wide),
    )
    z, dz = None if saved._z is None else convert(saved._z, dtype), gradients.place("z", x, x.shape, dtype, order)
    by_pixels = is_channels_last(order, options.layout)
    binding.normalize(given, z, convert(dy, dtype), dz, saved.mask, options, by_pixels, True, gradients.accumulate)
    return gradients.deliver()


def _read_norm(x: Array, norm: Any, mode: str) -> _Norm:
    if not 2 <= x.ndim <= 5:
        raise ValueError(f"x has shape {x.shape}; expected a batch, a channel and 0 to 3 spatial axes")
    if isinstance(norm, BatchNorm):
        parameters = read_parameter("norm.scale", norm.scale), read_parameter("norm.bias", norm.bias)
        return _Norm(0, x, *parameters, *read_running("norm", norm, mode))
    if not isinstance(norm, GroupNorm):
        raise TypeError(f"norm is of type {type(norm).__name__}; expected a BatchNorm or a GroupNorm")
    groups = read_int("norm.groups", norm.groups)
    if groups < 1:
        raise ValueError(f"norm.groups is {groups}; expected a positive divisor of x's channels")
    scale = None if norm.scale is None else read_parameter("norm.scale", norm.scale)
    return _Norm(groups, x, scale, None if norm.bias is None else read_parameter("norm.bias", norm.bias))


def _count_channels(x: Array, options: NormOptions) -> int:
    return int(x.shape[-1 if options.layout == CHANNELS_LAST else 1])


def _allocate_state(norm: _Norm, z: Array | None, order: Order, options: NormOptions) -> SavedNorm:
    """Hands `norm` its statistics too."""
    x, channels = norm.x, _count_channels(norm.x, options)
    shape = (len(x), min(norm.groups, channels)) if norm.groups else (channels,)  # the core refuses too many groups
    norm.mean, norm.invstd = mean, invstd = [allocate(x, shape, statistics_type(x.dtype)) for _ in range(2)]
    mask = None
    if options.activation.saves_mask:
        size = len(x) * ((math.prod(x.shape[1:]) + 7) // 8) if norm.groups else (x.size + 7) // 8
        mask = allocate(x, (size,), MASK_TYPE)
    inputs = {"x": x, "scale": norm.scale, "bias": norm.bias, "z": z}
    names = tuple([name for name, array in inputs.items() if array is not None])
    kept = _Norm(norm.groups, x, norm.scale, norm.bias)
    return SavedNorm(mean, invstd, mask, kept, z if options.activation.needs_input else None, names, order, options)
