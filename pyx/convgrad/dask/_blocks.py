"""What runs on the workers: one call of convgrad for one chunk of ``[N, C, *size]``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import convgrad

Block = NDArray[Any]
Shape = tuple[int, ...]
Options = dict[str, Any]


def sum_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def conv(x: Block, w: Block, bias: Block | None, options: Options) -> Block:
    return convgrad.conv(x, w, bias, **options)


def conv_transpose(
    y: Block, w: Block, bias: Block | None, shape: Shape, covered: tuple[slice, ...], options: Options
) -> Block:
    rest = 0 if bias is None else convgrad.asarray(bias, "bias").reshape(-1, *[1] * (len(shape) - 2))
    x = _new_input(y, shape, covered, w.dtype, rest)
    if y.size:
        convgrad.conv_transpose(y, w, bias=bias, out=x[covered], **options)
    return x


def conv_grad(
    x: Block | Shape,
    w: Block | Shape,
    dy: Block,
    wrt: Sequence[str],
    dtype: np.dtype[Any],
    covered: tuple[slice, ...],
    options: Options,
) -> dict[str, Block]:
    """A chunk of ``dx``, and what that chunk of `x` adds to ``dw``, unrounded. `dy` is all that reaches the chunk."""
    x_shape, w_shape = (factor if isinstance(factor, tuple) else factor.shape for factor in (x, w))
    results = {}
    if "x" in wrt:
        results["x"] = _new_input(dy, x_shape, covered, dtype, 0)
    if "w" in wrt:
        results["w"] = np.zeros(w_shape, sum_type(dtype))
    if dy.size:
        out = tuple(result[covered] if name == "x" else result for name, result in results.items())
        factor = out[0].shape if isinstance(x, tuple) else convgrad.asarray(x, "a chunk of x")[covered]
        convgrad.conv_grad(factor, w, dy.astype(dtype, copy=False), wrt=tuple(results), out=out, **options)
    return results


def bias_grad(dy: Any, dtype: np.dtype[Any]) -> Block:
    dy = convgrad.asarray(dy, "a chunk of dy").astype(dtype, copy=False)
    channels = dy.shape[1]
    total = np.zeros(channels, sum_type(dtype))
    if dy.size:
        convgrad.conv_grad(dy.shape, (channels, *[1] * (dy.ndim - 1)), dy, groups=channels, wrt="bias", out=total)
    return total


def add_up(terms: Sequence[Block], dtype: np.dtype[Any]) -> Block:
    total = np.zeros(terms[0].shape, np.promote_types(terms[0].dtype, np.float64))
    with np.errstate(invalid="ignore", over="ignore"):  # as quiet as the kernels
        for term in terms:
            total += term
        return total.astype(dtype)


def _new_input(like: Block, shape: Shape, covered: tuple[slice, ...], dtype: np.dtype[Any], rest: Any) -> Block:
    """In the memory order of `like`, and holding `rest` wherever the call will not write."""
    x = np.empty_like(like, dtype, shape=shape)
    if x[covered].size < x.size:
        x[...] = rest
    return x
