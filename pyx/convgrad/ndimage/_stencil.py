"""SciPy's description of a filter, read as a correlation with padding."""

import operator
from typing import Any, NamedTuple, Self

import numpy as np

from convgrad.ops._arrays import asarray
from convgrad.ops._types import Array

# SciPy's "reflect" is NumPy's "symmetric", and its "mirror" NumPy's "reflect".
_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "zeros"}
_MODES |= {"grid-mirror": "symmetric", "grid-wrap": "wrap", "grid-constant": "zeros"}


class Stencil(NamedTuple):
    """A correlation. `weights` has every axis of the input, and `before` the padding at the start of each."""

    weights: Array
    before: tuple[int, ...]
    mode: str

    @classmethod
    def read(cls, weights: Any, ndim: int, mode: Any, origin: Any, axes: Any, *, convolves: bool) -> Self:
        weights = asarray(weights, "weights")
        axes = range(ndim) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, ndim, "axes")
        is_single = type(origin) is int or not np.ndim(origin)  # the first test is the quicker
        origins = [operator.index(origin)] * len(axes) if is_single else list(map(operator.index, origin))
        if not isinstance(mode, str) or mode not in _MODES:
            error = ValueError if isinstance(mode, str) else TypeError
            raise error(f"mode is {mode!r}; expected one of {', '.join(map(repr, _MODES))}")
        if weights.ndim != len(axes) or weights.size == 0:
            raise ValueError(f"weights has shape {weights.shape}; expected {len(axes)} axes, none of them empty")
        if len(origins) != len(axes):
            raise ValueError(f"origin is {origin}; expected an int, or one for each of the {len(axes)} axes")
        if len(axes) < ndim:
            # As in SciPy, the weights' axes follow the array's order, and the origins that of `axes`.
            by_axis = dict(zip(axes, origins, strict=True))
            weights = np.expand_dims(weights, [axis for axis in range(ndim) if axis not in axes])
            origins = [by_axis.get(axis, 0) for axis in range(ndim)]
        before = []
        for axis, taps in enumerate(weights.shape):
            centre = taps // 2 + origins[axis]
            if not 0 <= centre < taps:
                raise ValueError(f"origin is {origin}; expected {-(taps // 2)} to {(taps - 1) // 2} on axis {axis}")
            before.append(taps - 1 - centre if convolves else centre)
        if convolves:
            return cls(weights[*[slice(None, None, -1)] * ndim, ...], tuple(before), _MODES[mode])
        return cls(weights.conj() if weights.dtype.kind == "c" else weights, tuple(before), _MODES[mode])
