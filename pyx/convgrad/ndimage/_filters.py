"""`correlate` and `convolve`: their types, and complex filters as real ones."""

import functools
from typing import Any

import numpy as np

from convgrad import _bind
from convgrad._borders import MODES
from convgrad.ndimage._stencil import Stencil
from convgrad.ops._arrays import asarray
from convgrad.ops._types import Array, DType

_FLOAT64_DIGITS = 53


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
        With an axis for each of `axes`. Complex ones are conjugated.
    output : ndarray or dtype, optional
        By default a new array of the type of `input`. An integer result loses its fraction, unless it is a whole
        number but for the rounding of `weights`.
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
    cval = _read_cval(cval, source)
    result = _read_output(output, source, is_complex="c" in (source.dtype.kind, stencil.weights.dtype.kind))
    if source.size == 0:
        return result
    overlaps = output is result and (
        np.may_share_memory(source, result) or np.may_share_memory(stencil.weights, result)
    )
    target = np.empty_like(result) if overlaps else result
    if target.dtype.kind == "c":
        _filter_parts(source, stencil, cval, target)
    else:
        _filter_real(source, stencil, cval.real, target)
    if overlaps:
        result[...] = target
    return result


def _filter_parts(source: Array, stencil: Stencil, cval: complex, target: Array) -> None:
    """A part that an operand lacks takes no part, so an Inf in a real part leaves the imaginary one alone."""
    real, imaginary = (stencil._replace(weights=part) for part in (stencil.weights.real, stencil.weights.imag))
    _filter_real(source.real, real, cval.real, target.real)
    if source.dtype.kind != "c":
        _filter_real(source, imaginary, cval.real, target.imag)
        return
    _filter_real(source.imag, real, cval.imag, target.imag)
    if stencil.weights.dtype.kind == "c":
        term = np.empty(target.shape, np.promote_types(source.real.dtype, target.real.dtype))
        with np.errstate(all="ignore"):
            _filter_real(source.imag, imaginary, cval.imag, term)
            target.real -= term
            _filter_real(source.real, imaginary, cval.real, term)
            target.imag += term


def _filter_real(source: Array, stencil: Stencil, cval: float, target: Array) -> None:
    weights, before = stencil.weights, stencil.before
    if not source.ndim:
        source, weights, before, target = source[None], weights[None], (0,), target[None]
    # SciPy has no types but the kernel's. The others, such as float16, go through a copy.
    if not _suits_kernel(source.dtype):
        source = source.astype(np.float32 if source.itemsize <= 2 else np.float64)
    sums = target if _suits_kernel(target.dtype) else np.empty_like(target, np.float64)
    digits, weights = _digits_of(weights.dtype), np.array(weights, np.float64, order="C")
    _bind.correlate.correlate(source, weights, digits, before, MODES.index(stencil.mode), cval, sums)
    if sums is not target:
        with np.errstate(all="ignore"):
            target[...] = sums


def _suits_kernel(dtype: DType) -> bool:
    return (dtype.kind, dtype.itemsize) in _bind.correlate.NUMBER_TYPES


@functools.cache
def _digits_of(dtype: DType) -> int:
    """The binary digits to which weights of this type have been rounded. Integers become float64."""
    if dtype.itemsize >= 8 or "float" not in dtype.name:
        return _FLOAT64_DIGITS
    if dtype.type.__module__ == "numpy":
        return int(np.finfo(dtype.type).nmant) + 1
    import ml_dtypes  # which is slow, but whoever has its types has done it

    return int(ml_dtypes.finfo(dtype.type).nmant) + 1  # type: ignore[no-untyped-call, unused-ignore]


def _read_cval(cval: Any, source: Array) -> complex:
    if type(cval) is float:
        return cval
    constant = asarray(cval, "cval")
    if constant.ndim or (constant.imag and source.dtype.kind != "c"):
        raise ValueError(f"cval is {cval!r}; expected one number, which is real unless input is complex")
    return complex(constant)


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
    result = np.empty(source.shape, np.promote_types(dtype, np.complex64) if is_complex else dtype)
    return asarray(result, "output")
