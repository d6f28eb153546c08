"""`correlate` and `convolve`: their types, and whether the kernels can take the arrays as they are."""

from typing import Any

import numpy as np

from convgrad.ndimage._stencil import Array, Stencil
from convgrad.ndimage._tiles import filter_in_tiles
from convgrad.ops._arrays import asarray

_LARGEST_SINGLE_SUM = 2**14  # up to which float32 leaves an integer result's error under 1/30


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Correlate an array with `weights`, as ``scipy.ndimage.correlate`` does.

    Parameters
    ----------
    input : array
        Of any rank and numeric type.
    weights : array
        With an axis for each of `axes`, at most three of them longer than 1. Complex ones are conjugated.
    output : ndarray or dtype, optional
        By default a new array of the type of `input`. An integer result loses its fraction, and wraps around.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}
        SciPy's names, also with its ``grid-`` spellings. ``"reflect"`` repeats the edge, and ``"mirror"`` does not.
    cval : number
        What lies outside, under ``"constant"``.
    origin : int or sequence of ints
        Moves the weights' centre from ``length // 2``.
    axes : sequence of ints, optional
        Those that are filtered; by default all.
    """
    return _filter(input, weights, output, mode, cval, origin, axes, convolves=False)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Convolve an array with `weights`, as ``scipy.ndimage.convolve`` does. The arguments are those of `correlate`."""
    return _filter(input, weights, output, mode, cval, origin, axes, convolves=True)


def _filter(
    input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, *, convolves: bool
) -> Array:
    source = asarray(input, "input")
    stencil = Stencil.read(weights, source.ndim, mode, origin, axes, convolves=convolves)
    constant = asarray(cval, "cval")
    if constant.ndim or (constant.imag and source.dtype.kind != "c"):
        raise ValueError(f"cval is {cval!r}; expected one number, which is real unless input is complex")
    cval = 0 if stencil.mode != "zeros" else complex(constant) if constant.imag else float(constant.real)
    result = _read_output(output, source, is_complex="c" in (source.dtype.kind, stencil.weights.dtype.kind))
    if source.size == 0:
        return result
    dtype = _working_type(source, stencil.weights, result, cval)
    is_real = stencil.weights.dtype.kind != "c" and source.dtype.kind == "c"  # then they take half the work
    stencil = stencil._replace(weights=stencil.weights.astype(dtype))
    target = np.empty_like(result) if np.may_share_memory(source, result) else result
    if cval == 0 and all(array.dtype == dtype and array.flags.aligned for array in (source, target)):
        (stencil._replace(weights=stencil.weights.real) if is_real else stencil).apply(source, target)
    else:
        filter_in_tiles(*_with_an_axis(source, target, stencil), cval)
    if target is not result:
        result[...] = target
    return result


def _with_an_axis(source: Array, target: Array, stencil: Stencil) -> tuple[Array, Array, Stencil]:
    if source.ndim:
        return source, target, stencil
    return source[None], target[None], stencil._replace(weights=stencil.weights[None], padding=((0, 0),))


def _read_output(output: Any, source: Array, *, is_complex: bool) -> Array:
    if isinstance(output, np.ndarray):
        if output.shape != source.shape:
            raise ValueError(f"output has shape {output.shape}; expected {source.shape}, that of input")
        if not output.flags.writeable:
            raise ValueError("output is read-only; expected a writable array")
        if is_complex and output.dtype.kind != "c":
            raise TypeError(f"output has type {output.dtype}; expected a complex type, as input or weights has")
        asarray(output, "output")  # refuses what holds no numbers
        return output
    try:
        dtype = source.dtype.newbyteorder("=") if output is None else np.dtype(output)
    except TypeError:
        raise TypeError(f"output is of type {type(output).__name__}; expected an ndarray or a dtype") from None
    result = np.empty_like(source, np.promote_types(dtype, np.complex64) if is_complex else dtype)
    return asarray(result, "output")


def _working_type(source: Array, weights: Array, result: Array, cval: Any) -> np.dtype[Any]:
    """Single precision serves where the result has no more, or is a small integer."""
    if result.dtype.kind in "biu":
        largest = max(255, abs(cval)) * np.abs(weights, dtype=np.float64).sum()
        is_single = source.itemsize == 1 and largest <= _LARGEST_SINGLE_SUM
    else:
        is_single = all(np.can_cast(array.dtype, np.complex64) for array in (source, result))
    is_complex = "c" in (source.dtype.kind, weights.dtype.kind)
    return np.promote_types(np.float32 if is_single else np.float64, np.complex64 if is_complex else np.float32)
