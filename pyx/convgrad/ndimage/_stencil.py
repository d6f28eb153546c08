"""SciPy's description of a filter, as calls of `convgrad.conv` on views of an array."""

import operator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from convgrad.ops._arrays import asarray
from convgrad.ops.conv import conv, conv_transpose

Array = NDArray[Any]

# SciPy's "reflect" is NumPy's "symmetric", and its "mirror" NumPy's "reflect".
_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "zeros"}
_MODES |= {"grid-mirror": "symmetric", "grid-wrap": "wrap", "grid-constant": "zeros"}
_MOST_CHANNELS = 256  # each has a copy of the filter in the kernels
MOST_PLAIN_TAPS = 150  # a longer filter gains more from the Fourier scheme, which takes no dilation


def _woven(source: Array, target: Array, channel: int) -> tuple[Array, Array, int]:
    """Interleaved channels as one, whose pixels lie further apart. That spares sorting them into planes."""
    count = source.shape[channel]
    if any(array.strides[-1] != count * array.strides[channel] for array in (source, target)):
        return source, target, 1
    moved = (np.moveaxis(array, channel, -1) for array in (source, target))
    source, target = (np.expand_dims(array.reshape(*array.shape[:-2], -1), channel) for array in moved)
    return source, target, count


class Stencil(NamedTuple):
    """A correlation. `weights` and `padding` have every axis of the input."""

    weights: Array
    padding: tuple[tuple[int, int], ...]
    mode: str

    @classmethod
    def read(cls, weights: Any, ndim: int, mode: Any, origin: Any, axes: Any, *, convolves: bool) -> Self:
        weights = asarray(weights, "weights")
        axes = np.lib.array_utils.normalize_axis_tuple(range(ndim) if axes is None else axes, ndim, "axes")
        origins = [operator.index(each) for each in (origin if np.ndim(origin) else [origin] * len(axes))]
        if not isinstance(mode, str) or mode not in _MODES:
            error = ValueError if isinstance(mode, str) else TypeError
            raise error(f"mode is {mode!r}; expected one of {', '.join(map(repr, _MODES))}")
        if weights.ndim != len(axes) or weights.size == 0:
            raise ValueError(f"weights has shape {weights.shape}; expected {len(axes)} axes, none of them empty")
        if sum(length > 1 for length in weights.shape) > 3:
            raise ValueError(f"weights has shape {weights.shape}; expected at most three axes longer than 1")
        if len(origins) != len(axes):
            raise ValueError(f"origin is {origin}; expected an int, or one for each of the {len(axes)} axes")
        # As in SciPy, the weights' axes follow the array's order, whatever that of `axes`, which the origins follow.
        by_axis = dict(zip(axes, origins, strict=True)) if len(axes) < ndim else dict(enumerate(origins))
        weights, padding = np.expand_dims(weights, [axis for axis in range(ndim) if axis not in axes]), []
        for axis, taps in enumerate(weights.shape):
            before = taps // 2 + by_axis.get(axis, 0)
            if not 0 <= before < taps:
                raise ValueError(f"origin is {origin}; expected {-(taps // 2)} to {(taps - 1) // 2} on axis {axis}")
            padding.append((taps - 1 - before, before) if convolves else (before, taps - 1 - before))
        if convolves:
            return cls(np.flip(weights), tuple(padding), _MODES[mode])
        return cls(weights.conj() if weights.dtype.kind == "c" else weights, tuple(padding), _MODES[mode])

    def apply(self, source: Array, target: Array, adjoint: bool = False, **options: Any) -> None:
        """The weights and `target` have the type to compute in. A `bias` is one number."""
        batch, channel, spatial, looped = self._roles(source)
        order = [*looped, *batch, *channel, *spatial]
        missing = [len(looped) + place for place, axes in enumerate((batch, channel, spatial)) if not axes]
        source, target = (np.expand_dims(array.transpose(order), missing) for array in (source, target))
        kernel = [self.weights.shape[axis] for axis in spatial] or [1]
        if spatial and self.padding[spatial[-1]] == (0, 0) and self.weights.size <= MOST_PLAIN_TAPS:
            source, target, spacing = _woven(source, target, len(looped) + 1)
            options["dilation"] = (*[1] * (len(kernel) - 1), spacing)
        groups = source.shape[len(looped) + 1]
        w = np.broadcast_to(self.weights.transpose(order).reshape(kernel), (groups, 1, *kernel))
        options |= {"padding": tuple([self.padding[axis] for axis in spatial]) or 0, "padding_mode": self.mode}
        if "bias" in options:
            options["bias"] = np.full(groups, options["bias"])
        for index in np.ndindex(source.shape[: len(looped)]):
            function = conv_transpose if adjoint else conv
            function(source[index], w, groups=groups, out=target[index], **options)

    def _roles(self, source: Array) -> tuple[list[int], ...]:
        """Spatial axes are in memory order. One that is not filtered joins them if it would fill the vectors better."""
        in_memory = sorted(range(source.ndim), key=lambda axis: (source.shape[axis] > 1, -abs(source.strides[axis])))
        spatial = {axis for axis in in_memory if self.weights.shape[axis] > 1}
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
