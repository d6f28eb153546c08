"""Complex convolutions as up to four real ones, on views of the real and imaginary parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from convgrad._bind import conv as binding
from convgrad.ops._arrays import convert, is_on_gpu, read_array, read_parameter
from convgrad.ops._options import ConvOptions
from convgrad.ops._types import Array, DType, Shape

_MOST_WORK = 2**20  # for NumPy's search for a shared element

Parts = list[Array]  # the real one, and any imaginary one


def read_bias(bias: Any, dtype: DType) -> Array:
    """A complex result may have a complex bias."""
    if dtype.kind != "c":
        return read_parameter("bias", bias)
    array = read_array("bias", bias)
    is_complex = array.dtype.kind == "c" and not is_on_gpu(array)
    return convert(array, dtype) if is_complex else read_parameter("bias", array)


def _parts_of(array: Array, dtype: DType) -> Parts:
    if array.dtype.kind != "c":
        return [convert(array, np.finfo(dtype).dtype)]
    array = convert(array, dtype)
    return [array.real, array.imag]


def _expect_apart(results: Mapping[str, Array | None], operands: Mapping[str, Array | None]) -> None:
    """The core sees one part at a time, and could refuse the second after the first was written."""
    others = {name: array for name, array in operands.items() if isinstance(array, np.ndarray)}
    for name, result in results.items():
        if result is None:
            continue
        if is_on_gpu(result):
            raise TypeError(f"{name} is in device memory; expected host memory, as the GPU has no complex numbers")
        for other, array in others.items():
            try:
                shares = np.shares_memory(result, array, max_work=_MOST_WORK)  # type: ignore[arg-type]
            except np.exceptions.TooHardError:
                shares = True
            if shares:
                raise ValueError(f"{name} shares memory with {other}; expected memory of its own")
        others[name] = result


def _adding(options: ConvOptions, adds: bool) -> ConvOptions:
    return *options[:4], adds, options[5]


def _filter(
    source: Parts, w: Parts, bias: Parts, target: Array, options: ConvOptions, transposed: bool, size: Shape | None
) -> None:
    """Going backward the filter is conjugated."""
    for part, result in enumerate((target.real, target.imag)):
        offset, adds = bias[part] if part < len(bias) else None, options[4]
        if len(source) == len(w) == 1 == part and not adds:  # of a gradient whose other factor is complex
            result[...] = 0
        for which, image in enumerate(source):
            if (other := which ^ part) < len(w):
                is_negated = other == 1 and part == transposed
                weights = -w[other] if is_negated else w[other]
                binding.conv(image, weights, offset, result, _adding(options, adds), transposed, size)
                offset, adds = None, True


def conv(
    source: Array,
    w: Array,
    bias: Array | None,
    target: Array,
    options: ConvOptions,
    transposed: bool = False,
    size: Shape | None = None,
) -> None:
    _expect_apart({"out": target}, {"y" if transposed else "x": source, "w": w, "bias": bias})
    offsets = [] if bias is None else _parts_of(bias, target.dtype) if bias.dtype.kind == "c" else [bias]
    _filter(_parts_of(source, target.dtype), _parts_of(w, target.dtype), offsets, target, options, transposed, size)


def conv_grad(
    x: Array | Shape,
    w: Array | Shape,
    dy: Array,
    results: Mapping[str, Array | None],
    options: ConvOptions,
    dtype: DType,
) -> None:
    """dx = conv_transpose(dy, w), and dw sums dy * conj(x)."""
    shapes = {name: factor if isinstance(factor, tuple) else factor.shape for name, factor in (("x", x), ("w", w))}
    upstream = _parts_of(dy, dtype)
    binding.conv_grad(shapes["x"], shapes["w"], upstream[0], None, None, None, options)
    for name, shape in (shapes | {"bias": shapes["w"][:1]}).items():
        if (result := results[name]) is not None and (result.shape, result.dtype) != (shape, dtype):
            error = TypeError if result.shape == shape else ValueError
            raise error(
                f'out for "{name}" is {result.dtype} of shape {result.shape}; expected {dtype} of shape {shape}'
            )
    _expect_apart({f'out for "{name}"': result for name, result in results.items()}, {"x": x, "w": w, "dy": dy})  # type: ignore[dict-item]
    dx, dw, dbias = results.values()
    fresh, sums = _adding(options, False), {}
    if dw is not None and not isinstance(x, tuple):
        total, term = np.zeros(dw.shape, dtype), np.empty(dw.shape, upstream[0].dtype)
        for which, image in enumerate(_parts_of(x, dtype)):
            for other, gradient in enumerate(upstream):
                binding.conv_grad(image, dw.shape, gradient, None, term, None, fresh)
                part = total.imag if which != other else total.real
                part += -term if which > other else term
        sums["w"] = total
    if dbias is not None:
        sums["bias"] = np.zeros(dbias.shape, dtype)
        for gradient, part in zip(upstream, (sums["bias"].real, sums["bias"].imag), strict=False):
            binding.conv_grad(shapes["x"], shapes["w"], gradient, None, None, part, fresh)
    if dx is not None and not isinstance(w, tuple):
        _filter(upstream, _parts_of(w, dtype), [], dx, options, True, None)
    for name, total in sums.items():
        results[name][...] = results[name] + total if options[4] else total  # type: ignore[index]
