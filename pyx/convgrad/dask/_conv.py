"""Reads the arguments. convgrad itself checks them, on a batch of no images, which costs nothing at any size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

import convgrad
from convgrad._borders import read_padding_mode
from convgrad.dask import _borders, _graphs
from convgrad.dask._axes import Axis
from convgrad.dask._blocks import Options, Shape, sum_type
from convgrad.dask._operands import read


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> da.Array:
    """Convolve lazily. The result has a chunk for each chunk of `x` that lies under the middle of some window."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "algorithm": algorithm}
    x, w, bias = read("x", x), read("w", w), None if bias is None else read("bias", bias)
    y = _rehearse(
        convgrad.conv, _no_images(x), _stand_in(w), _stand_in(bias), layout=layout, padding_mode=padding_mode, **options
    )
    problem = _problem(x.shape, w.shape, y.shape, y.dtype, layout, options)
    x = _to_first(x, layout)
    if (mode := read_padding_mode(padding_mode)) != "zeros":
        problem, pairs = _over_padded(problem)
        x = _borders.pad(x, pairs, mode)
    return _to_layout(_graphs.conv(problem, x, _whole(w, y.dtype), _whole(bias)), layout)


def conv_transpose(
    y: Any,
    w: Any,
    size: Any = None,
    *,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> da.Array:
    """Apply the adjoint of `conv` lazily. The result's chunks are those of `y`, stretched by the stride."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "algorithm": algorithm}
    y, w, bias = read("y", y), read("w", w), None if bias is None else read("bias", bias)
    operands = _no_images(y), _stand_in(w), size
    x = _rehearse(
        convgrad.conv_transpose, *operands, bias=_stand_in(bias), layout=layout, padding_mode=padding_mode, **options
    )
    problem = _problem((len(y), *x.shape[1:]), w.shape, y.shape, x.dtype, layout, options)
    y, mode = _to_first(y, layout), read_padding_mode(padding_mode)
    if mode == "zeros":
        return _to_layout(_graphs.conv_transpose(problem, y, _whole(w, x.dtype), _whole(bias)), layout)
    problem, pairs = _over_padded(problem, rounds=False)
    folded = _borders.fold(_graphs.conv_transpose(problem, y, _whole(w, problem.dtype), None), pairs, mode)
    if bias is not None:
        folded += _whole(bias, problem.dtype).reshape(-1, *[1] * len(pairs))
    return _to_layout(folded.astype(x.dtype), layout)


def conv_grad(
    x: Any,
    w: Any,
    dy: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
    wrt: str | Sequence[str] = ("x", "w"),
) -> Any:
    """Take the gradients of `conv` lazily. Compute them together, as they share their work.

    The ``x`` gradient has the chunks of `x`, which need not match those of `dy`. The ``w`` and ``bias`` gradients are
    one chunk each, summed in a tree that the chunks alone fix, so their bits do not depend on the scheduler.
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "algorithm": algorithm}
    x, w = (value if _is_shape(value) else read(name, value) for name, value in (("x", x), ("w", w)))
    dy = read("dy", dy)
    operands = _no_images(x), _stand_in(w), _no_images(dy)
    results = _rehearse(convgrad.conv_grad, *operands, layout=layout, wrt=wrt, padding_mode=padding_mode, **options)
    batch = getattr(x, "shape", x)[0]
    if batch != len(dy):
        raise ValueError(f"dy has shape {dy.shape}; expected a batch of {batch}, that of x")
    x_shape, w_shape = (tuple(map(int, getattr(factor, "shape", factor))) for factor in (x, w))
    names, results = ((wrt,), (results,)) if isinstance(wrt, str) else (tuple(wrt), results)
    if not names:
        return ()
    dtype, gradients = results[0].dtype, {}
    problem, dy = _problem(x_shape, w_shape, dy.shape, dtype, layout, options), _to_first(dy, layout)
    if products := tuple(name for name in ("x", "w") if name in names):
        x = x_shape if _is_shape(x) else _to_first(x, layout)
        w = w_shape if _is_shape(w) else _whole(w, dtype)
        gradients = _products(problem, x, w, dy, products, read_padding_mode(padding_mode))
    if "x" in names:
        gradients["x"] = _to_layout(gradients["x"], layout)
    if "bias" in names:
        gradients["bias"] = _graphs.bias_grad(dy, dtype)
    return gradients[wrt] if isinstance(wrt, str) else tuple(gradients[name] for name in names)


def _products(
    problem: _graphs.Problem, x: Any, w: Any, dy: da.Array, wrt: tuple[str, ...], mode: str
) -> dict[str, Any]:
    if mode == "zeros":
        return _graphs.conv_grad(problem, x, w, dy, wrt)
    padded, pairs = _over_padded(problem, rounds=False)
    gradients = _graphs.conv_grad(padded, x if _is_shape(x) else _borders.pad(x, pairs, mode), w, dy, wrt)
    if "x" in wrt:
        gradients["x"] = _borders.fold(gradients["x"], pairs, mode)
    return {name: gradient.astype(problem.dtype) for name, gradient in gradients.items()}


def _over_padded(problem: _graphs.Problem, *, rounds: bool = True) -> tuple[_graphs.Problem, _borders.Pairs]:
    """The same convolution of an image that is padded already, and that padding."""
    batch, *spatial = problem.axes
    pairs = [(a.before, max((a.outputs - 1) * a.stride + a.span - a.before - a.inputs, 0)) for a in spatial]
    axes = [replace(axis, inputs=axis.inputs + sum(pair), before=0) for axis, pair in zip(spatial, pairs, strict=True)]
    return replace(problem, axes=(batch, *axes), dtype=problem.dtype if rounds else sum_type(problem.dtype)), pairs


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(np.ndim(length) == 0 for length in value)


def _stand_in(value: Any, shape: Shape | None = None) -> Any:
    if not isinstance(value, da.Array):
        return shape or value
    return np.broadcast_to(np.zeros((), value.dtype), shape or value.shape)


def _no_images(value: Any) -> Any:
    shape = getattr(value, "shape", value)
    return _stand_in(value, (0, *shape[1:]) if shape else shape)


def _rehearse(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    try:
        return function(*operands, **options)
    except ValueError as error:
        error.add_note("convgrad.dask checks the arguments with a batch of 0 in place of yours")
        raise


def _problem(x: Shape, w: Shape, y: Shape, dtype: Any, layout: str, options: Options) -> _graphs.Problem:
    channel = convgrad.channel_axis(layout)
    size, output = (shape[2:] if channel == 1 else shape[1:-1] for shape in (x, y))
    window = convgrad.Window(w[2:], **{name: options[name] for name in ("stride", "padding", "dilation")})
    spatial = map(Axis, size, output, window.span, window.stride, [before for before, _ in window.padding(size)])
    shared = options | {"stride": window.stride, "dilation": window.dilation, "padding": None}
    return _graphs.Problem((Axis(x[0], x[0]), *spatial), (x[channel], y[channel]), shared, dtype)


def _whole(parameter: da.Array | None, dtype: Any = None) -> Any:
    """A filter in the result's type brings each chunk's call to that type."""
    return None if parameter is None else parameter.astype(dtype or parameter.dtype).rechunk(-1)


def _to_first(image: da.Array, layout: str) -> da.Array:
    """Each chunk is only viewed so, and keeps its memory order."""
    return (image if convgrad.channel_axis(layout) == 1 else da.moveaxis(image, -1, 1)).rechunk({1: -1})


def _to_layout(image: da.Array, layout: str) -> da.Array:
    return image if convgrad.channel_axis(layout) == 1 else da.moveaxis(image, 1, -1)
