"""Volumes to columns and back."""

from typing import Any

from convgrad._bind.columns import rearrange, result_shape
from convgrad.ops._arrays import common_type, convert, read_array, read_movable
from convgrad.ops._memory import allocate
from convgrad.ops._options import is_sequence, read_border, read_layout, read_lengths, read_window, shown
from convgrad.ops._results import read_accumulate, read_out
from convgrad.ops._types import Array, ArrayInput, Ints, Padding, Shape


def vol2col(
    vol: ArrayInput,
    kernel: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    layout: str = "channels_first",
    out: Array | None = None,
) -> Array:
    """Unfold a volume into columns: ``col[c, tap, o] = vol[c, o * stride - before + tap * dilation]``, or padding.

    Parameters
    ----------
    vol : array
        ``[C, D, H, W]``, or ``[D, H, W, C]`` with channels last, with or without a leading batch axis. Any numeric
        or bool type is kept as it is.
    kernel : int or sequence of ints
        An int means three spatial axes. A sequence of length 1 or 2 gives im2col.
    stride, padding, padding_mode, dilation, layout, out
        See ``help(convgrad)``.

    Returns
    -------
    col : ndarray
        C-contiguous ``[C, kd, kh, kw, od, oh, ow]`` in both layouts, after the batch axis if there is one.
    """
    vol = read_movable("vol", vol)
    layout_code = read_layout(layout)
    lengths = _read_extents("kernel", kernel, 3)
    if not is_sequence(kernel) and layout.lower() not in ("channels_first", "channels_last", "ncdhw", "ndhwc"):
        raise ValueError(
            f"kernel is the int {kernel}, which means three spatial axes, but layout is {layout!r}; "
            "expected a sequence with one length per spatial axis"
        )
    options = (
        read_window(len(lengths), stride, padding, dilation),
        len(lengths),
        layout_code,
        False,
        read_border(padding_mode),
    )
    dtype = vol.dtype
    col = allocate(vol, result_shape(vol, lengths, options), dtype) if out is None else read_out(out, dtype)
    rearrange(vol, lengths, col, options)
    return col if out is None else out


def col2vol(
    col: ArrayInput,
    size: Ints,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    layout: str = "channels_first",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Fold columns into a volume: the adjoint of `vol2col`, not its inverse.

    Entries that came from the same cell are summed, and a cell that no patch covers is 0.

    Parameters
    ----------
    col : array
        ``[C, kd, kh, kw, od, oh, ow]`` in both layouts, with or without a leading batch axis.
    size : int or sequence of ints
        The spatial size of the volume. A sequence of length 1 or 2 gives col2im; an int serves every axis of `col`.
    stride, padding, padding_mode, dilation, layout, out, accumulate
        See ``help(convgrad)``.

    Returns
    -------
    vol : ndarray
        C-contiguous, in `layout`.
    """
    col = read_array("col", col)
    dtype = common_type(col=col)
    lengths = _read_extents("size", size, min(max((col.ndim - 1) // 2, 1), 3))
    window = read_window(len(lengths), stride, padding, dilation)
    options = window, len(lengths), read_layout(layout), read_accumulate(accumulate, out), read_border(padding_mode)
    vol = allocate(col, result_shape(col, lengths, options, folds=True), dtype) if out is None else read_out(out, dtype)
    rearrange(convert(col, dtype), lengths, vol, options, folds=True)
    return vol if out is None else out


def _read_extents(name: str, value: Any, axes_of_an_int: int) -> Shape:
    axes = len(value) if is_sequence(value) else axes_of_an_int
    if not 1 <= axes <= 3:
        raise ValueError(f"{name} is {shown(value)}; expected an int, or 1, 2 or 3 of them")
    return read_lengths(name, value, axes)
