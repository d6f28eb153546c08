"""A convolution as a matrix that is never formed."""

import math
import operator
from typing import Any

import numpy as np

from convgrad.ndimage._stencil import Stencil
from convgrad.ops._types import Array
from convgrad.ops.conv import conv, conv_transpose

_MOST_CHANNELS = 256  # each has a copy of the filter in the kernels
_MOST_WOVEN_TAPS = 150  # a longer filter gains more from the Fourier scheme, which takes no dilation


def convolution_operator(weights: Any, shape: Any, mode: str = "reflect") -> Any:
    """Return a ``scipy.sparse.linalg.LinearOperator`` for `convolve`, on flattened arrays of `shape`.

    Its ``rmatvec`` is the exact adjoint, borders included. Its type is that of `weights`, or float64 for integers. A
    product is a call of `convgrad.conv` or its adjoint, in the type that this and the vector's promote to. At most
    three axes of `weights` are longer than 1. PyLops takes it through ``pylops.aslinearoperator``.
    """
    from scipy.sparse.linalg import LinearOperator

    lengths = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    if min(lengths, default=0) < 1:
        raise ValueError(f"shape is {shape}; expected one or more lengths, each at least 1")
    stencil = Stencil.read(weights, len(lengths), mode, 0, None, convolves=True)
    if sum(length > 1 for length in stencil.weights.shape) > 3:
        raise ValueError(f"weights has shape {stencil.weights.shape}; expected at most three axes longer than 1")
    dtype = np.promote_types(stencil.weights.dtype, np.float64 if stencil.weights.dtype.kind in "biu" else np.float32)
    stencil = stencil._replace(weights=stencil.weights.astype(dtype))

    def multiply(vector: Array, adjoint: bool) -> Array:
        result = np.empty(lengths, np.promote_types(dtype, vector.dtype))
        _apply(stencil, np.asarray(vector).reshape(lengths), result, adjoint)
        return result.ravel()

    products = {"matvec": lambda x: multiply(x, False), "rmatvec": lambda y: multiply(y, True)}
    return LinearOperator((math.prod(lengths),) * 2, dtype=dtype, **products)


def _apply(stencil: Stencil, source: Array, target: Array, adjoint: bool) -> None:
    """Makes the calls, on views that have a batch and a channel axis."""
    batch, channel, spatial, looped = _roles(stencil.weights, source)
    order = [*looped, *batch, *channel, *spatial]
    missing = [len(looped) + place for place, axes in enumerate((batch, channel, spatial)) if not axes]
    source, target = (np.expand_dims(array.transpose(order), missing) for array in (source, target))
    kernel, spacing = [stencil.weights.shape[axis] for axis in spatial] or [1], 1
    if spatial and kernel[-1] == 1 and stencil.weights.size <= _MOST_WOVEN_TAPS:
        source, target, spacing = _woven(source, target, len(looped) + 1)
    groups = source.shape[len(looped) + 1]
    w = np.broadcast_to(stencil.weights.transpose(order).reshape(kernel), (groups, 1, *kernel))
    padding = [(stencil.before[axis], stencil.weights.shape[axis] - 1 - stencil.before[axis]) for axis in spatial]
    options: dict[str, Any] = {"padding": padding or 0, "padding_mode": stencil.mode, "groups": groups}
    for index in np.ndindex(source.shape[: len(looped)]):
        function = conv_transpose if adjoint else conv
        function(source[index], w, dilation=(*[1] * (len(kernel) - 1), spacing), out=target[index], **options)


def _woven(source: Array, target: Array, channel: int) -> tuple[Array, Array, int]:
    """Interleaved channels as one, whose pixels lie further apart. That spares sorting them into planes."""
    count = source.shape[channel]
    if any(array.strides[-1] != count * array.strides[channel] for array in (source, target)):
        return source, target, 1
    moved = (np.moveaxis(array, channel, -1) for array in (source, target))
    source, target = (np.expand_dims(array.reshape(*array.shape[:-2], -1), channel) for array in moved)
    return source, target, count


def _roles(weights: Array, source: Array) -> tuple[list[int], ...]:
    """Spatial axes are in memory order. One that is not filtered joins them if it would fill the vectors better."""
    in_memory = sorted(range(source.ndim), key=lambda axis: (source.shape[axis] > 1, -abs(source.strides[axis])))
    spatial = {axis for axis in in_memory if weights.shape[axis] > 1}
    free, channel = [axis for axis in in_memory if axis not in spatial], []
    if free and free[-1] == in_memory[-1]:
        fastest = free.pop()
        is_long = source.shape[fastest] > _MOST_CHANNELS or not spatial
        channel = [] if is_long and len(spatial) < 3 else [fastest]
        spatial |= set() if channel else {fastest}
    batch = [free.pop()] if free else []
    while free and len(spatial) < 3 and source.shape[free[-1]] > 1:
        spatial.add(free.pop())
    return batch, channel, [axis for axis in in_memory if axis in spatial], free
