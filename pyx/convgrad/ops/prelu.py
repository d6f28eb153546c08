"""PReLU and its gradients."""

from numbers import Real
from typing import Any, TypedDict, Unpack, overload

from convgrad._bind import prelu as binding
from convgrad.ops._arrays import common_type, convert, is_on_gpu, read_array, read_parameter
from convgrad.ops._memory import allocate, memory_order
from convgrad.ops._options import read_choice, read_layout
from convgrad.ops._results import Gradients, read_out
from convgrad.ops._types import Array, ArrayInput, Names, Outs

_MODES = {None: 0, "all": 1, "channel": 2, "element": 3}  # as in convgrad.h


def prelu(
    x: ArrayInput,
    alpha: ArrayInput,
    *,
    mode: str | None = None,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Apply the parametric ReLU: ``x`` where ``x > 0``, and ``alpha * x`` elsewhere.

    Parameters
    ----------
    x : array
    alpha : array or float
        The slopes.
    mode : {None, "all", "channel", "element"}
        ``"all"`` takes one slope; ``"channel"`` one per channel, in any shape; ``"element"`` an array of shape
        ``x.shape[1:]``, or that after a 1. None means ``"all"`` for one element and ``"channel"`` for a 1-D `alpha`.
    layout : str
        Says whether the channel axis is the second or the last.
    out : array, optional
        May be `x` itself.

    Returns
    -------
    y : ndarray
        In the memory order of `x`.
    """
    x = read_array("x", x)
    alpha = _read_alpha(alpha, x)
    dtype = common_type(x=x)
    options = read_choice("mode", mode, _MODES), read_layout(layout), False
    y = allocate(x, x.shape, dtype, memory_order(x, options[1])) if out is None else read_out(out, dtype)
    binding.prelu(convert(x, dtype), alpha, None, y, None, options)
    return y if out is None else out


class _Keywords(TypedDict, total=False):
    mode: str | None
    layout: str
    accumulate: bool


@overload
def prelu_grad(
    x: ArrayInput, alpha: ArrayInput, dy: ArrayInput, *, wrt: str, out: Array | None = ..., **kw: Unpack[_Keywords]
) -> Array: ...
@overload
def prelu_grad(
    x: ArrayInput,
    alpha: ArrayInput,
    dy: ArrayInput,
    *,
    wrt: Names = ...,
    out: Outs | None = ...,
    **kw: Unpack[_Keywords],
) -> tuple[Array, ...]: ...
def prelu_grad(
    x: ArrayInput,
    alpha: ArrayInput,
    dy: ArrayInput,
    *,
    mode: str | None = None,
    layout: str = "channels_first",
    wrt: str | Names = ("x", "alpha"),
    out: Array | Outs | None = None,
    accumulate: bool = False,
) -> Array | tuple[Array, ...]:
    """Take the gradients of `prelu`, given the gradient `dy` of its output.

    Where ``x > 0``, ``dx = dy``. Elsewhere, 0 and NaN included, ``dx = alpha * dy`` and ``dalpha`` gets ``x * dy``.

    Parameters
    ----------
    x, alpha, mode, layout
        What `prelu` was given.
    dy : array
        Shaped like `x`.
    wrt : str or tuple of str
        Any of ``"x"`` and ``"alpha"``.
    out, accumulate
        See ``help(convgrad)``. The ``x`` gradient may go into `x` or `dy` itself.

    Returns
    -------
    ndarray, or a tuple in the order of `wrt`
        The ``alpha`` gradient has the shape of `alpha` and the type of the data.
    """
    gradients = Gradients(wrt, ("x", "alpha"), out, accumulate)
    x = read_array("x", x)
    alpha, dy = _read_alpha(alpha, x), read_array("dy", dy)
    dtype = common_type(x=x, dy=dy)
    options = read_choice("mode", mode, _MODES), read_layout(layout), gradients.accumulate
    dx = gradients.place("x", x, x.shape, dtype, memory_order(x, options[1]))
    dalpha = gradients.place("alpha", x, alpha.shape, dtype)
    binding.prelu(convert(x, dtype), alpha, convert(dy, dtype), dx, dalpha, options)
    return gradients.deliver()


def _read_alpha(alpha: Any, x: Array) -> Array:
    """A plain number serves on either device."""
    slopes = read_parameter("alpha", alpha)
    return x._number_beside(float(slopes)) if is_on_gpu(x) and isinstance(alpha, Real) else slopes  # type: ignore[attr-defined]
