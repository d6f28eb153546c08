"""Gradients of basic indexing."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

from convgrad._bind import slices as binding
from convgrad.ops._arrays import is_on_gpu, read_movable
from convgrad.ops._memory import allocate
from convgrad.ops._options import read_index, read_shape, shown
from convgrad.ops._results import read_accumulate, read_out
from convgrad.ops._types import Array, ArrayInput, Ints, Shape

_Entry: TypeAlias = SupportsIndex | slice | EllipsisType | None


def slice_grad(
    dy: ArrayInput,
    shape: Ints,
    index: _Entry | tuple[_Entry, ...],
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Take the gradient of ``x[index]``: `dy` where the index selects, and 0 elsewhere.

    Parameters
    ----------
    dy : array
        Exactly the shape of ``x[index]``. Any numeric or bool type is kept as it is.
    shape : sequence of ints
        The shape of ``x``.
    index
        Any NumPy basic index: slices, ints, ``...`` and ``None``. ``np.s_[1:, ::2]`` is a handy way to write one.
    out, accumulate
        See ``help(convgrad)``. `accumulate` needs one of the four float types.

    Returns
    -------
    dx : ndarray
    """
    dy = read_movable("dy", dy)
    shape = read_shape("shape", shape)
    accumulate = read_accumulate(accumulate, out)
    selected, selected_shape = _resolve(index, shape)
    if dy.shape != selected_shape:
        raise ValueError(f"dy has shape {dy.shape}; expected {selected_shape}, which index selects from {shape}")
    dx = allocate(dy, shape, dy.dtype) if out is None else read_out(out, dy.dtype)
    if dx.shape != shape:
        raise ValueError(f"out has shape {dx.shape}; expected {shape}")
    # Only axes of length 1 come and go, so this is a view.
    dy = dy.reshape([len(cells) for cells in selected])
    start = tuple([cells.start if cells else 0 for cells in selected])
    step = tuple([cells.step if len(cells) > 1 else 1 for cells in selected])
    binding.slice_grad(dy, dx, start, step, accumulate)
    return dx if out is None else out


def slice_array_grad(
    dy: ArrayInput | Sequence[ArrayInput], xs: Sequence[ArrayInput], index: SupportsIndex | slice
) -> list[Array]:
    """Take the gradient of ``xs[index]``, where `xs` is a list of arrays.

    Parameters
    ----------
    dy : array or list of arrays
        One array for an int `index`, and a list for a slice.
    xs : list of arrays
        Only their shapes and types are used.
    index : int or slice

    Returns
    -------
    list of ndarray
        New arrays shaped like `xs`: copies of `dy` where selected, and elsewhere zeros of the type in `xs`.
    """
    arrays = [read_movable(f"xs[{slot}]", x) for slot, x in enumerate(read_list("xs", xs))]
    if isinstance(index, slice):
        slots = _cells_of(index, len(arrays))
        given = read_list("dy", dy)
        if len(given) != len(slots):
            raise ValueError(f"dy has {len(given)} arrays; expected {len(slots)}, which index selects from xs")
        named = {slot: (f"dy[{place}]", given[place]) for place, slot in enumerate(slots)}
    else:
        named = {_wrap(read_index("index", index, "an int or a slice"), len(arrays), "xs"): ("dy", dy)}
    selected = {}
    for slot, (name, value) in named.items():
        selected[slot] = grad = read_movable(name, value)
        if grad.shape != arrays[slot].shape:
            raise ValueError(f"{name} has shape {grad.shape}; expected {arrays[slot].shape}, that of xs[{slot}]")
    if len({is_on_gpu(array) for array in (*arrays, *selected.values())}) > 1:
        raise TypeError("dy and xs are partly in host and partly in device memory; expected them all in one")
    return [
        slice_grad(selected[slot], x.shape, ...) if slot in selected else allocate(x, x.shape, x.dtype, zeroed=True)
        for slot, x in enumerate(arrays)
    ]


def read_list(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a list of arrays")
    return value


def _resolve(index: Any, shape: Shape) -> tuple[list[range], Shape]:
    """The cells that `index` selects on each axis, and the shape of ``x[index]``."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    consumed = sum(entry is not None and entry is not ... for entry in entries)
    if len(ellipses) > 1:
        raise IndexError(f"index has {len(ellipses)} ellipses; expected at most one")
    if consumed > len(shape):
        raise IndexError(f"index has {consumed} ints and slices; expected at most {len(shape)} for shape {shape}")
    gap = ellipses[0] if ellipses else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (len(shape) - consumed)

    selected: list[range] = []
    selected_shape = []
    for entry in entries:
        axis = len(selected)
        if entry is None:
            selected_shape.append(1)
        elif isinstance(entry, slice):
            selected.append(_cells_of(entry, shape[axis]))
            selected_shape.append(len(selected[axis]))
        else:
            position = read_index("an entry of index", entry, "a basic index: an int, a slice, ... or None")
            cell = _wrap(position, shape[axis], f"axis {axis}")
            selected.append(range(cell, cell + 1))
    return selected, tuple(selected_shape)


def _cells_of(entry: slice, length: int) -> range:
    try:
        return range(length)[entry]
    except TypeError:
        raise TypeError(f"index holds {entry}; expected a slice of ints or None") from None
    except ValueError:
        raise ValueError(f"index holds {entry}; expected a step other than 0") from None


def _wrap(position: int, length: int, where: str) -> int:
    if not -length <= position < length:
        raise IndexError(f"index is {shown(position)}, out of range for {where}; expected it within length {length}")
    return position % length
