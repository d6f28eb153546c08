"""Reads `wrt`, `out` and `accumulate`, and hands the results back."""

from typing import Any

from convgrad.ops._arrays import read_writable
from convgrad.ops._memory import Order, allocate
from convgrad.ops._options import read_flag, shown
from convgrad.ops._types import Array, DType, Shape


def read_accumulate(accumulate: Any, out: object) -> bool:
    if accumulate is False or not read_flag("accumulate", accumulate):
        return False
    if out is None:
        raise ValueError("accumulate is True but out is None; expected an out to add to")
    return True


def read_out(out: Any, dtype: DType) -> Array:
    """The `out` of an operation with one result."""
    array = read_writable("out", out)
    if array.dtype != dtype:
        raise TypeError(f"out has type {array.dtype}; expected {dtype}")
    return array


def read_wrt(wrt: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    if type(wrt) is tuple:
        names = wrt
    elif isinstance(wrt, str):
        names = (wrt,)
    elif isinstance(wrt, tuple | list):
        names = tuple(wrt)
    else:
        raise TypeError(f"wrt is {shown(wrt)}; expected a name or a tuple of names from {known}")
    for name in names:
        if not isinstance(name, str) or name not in known:
            error = ValueError if isinstance(name, str) else TypeError
            raise error(f"wrt names {shown(name)}; expected names from {known}")
    if len(set(names)) != len(names):
        raise ValueError(f"wrt is {names}; expected each name once")
    return names


class Gradients:
    """The results of one gradient call: the caller's `out` entries, and arrays allocated for the rest."""

    __slots__ = ("_out", "_results", "_single", "accumulate", "names")

    def __init__(self, wrt: Any, known: tuple[str, ...], out: Any, accumulate: Any) -> None:
        self.names = read_wrt(wrt, known)
        self.accumulate = read_accumulate(accumulate, out)
        self._single = isinstance(wrt, str)
        self._out = out
        self._results: dict[str, Any] = dict.fromkeys(self.names) if out is None else self._match(out)

    def _match(self, out: Any) -> dict[str, Any]:
        if not isinstance(out, tuple | list):
            if len(self.names) != 1:
                raise TypeError(f"out is of type {type(out).__name__}; expected a tuple, for wrt={self.names}")
            out = (out,)
        if len(out) != len(self.names):
            raise ValueError(f"out has {len(out)} entries; expected {len(self.names)}, for wrt={self.names}")
        return dict(zip(self.names, out, strict=True))

    def place(self, name: str, beside: Array, shape: Shape, dtype: DType, order: Order = None) -> Array | None:
        """The array that receives this gradient, or None if it is not wanted."""
        if name not in self._results:
            return None
        given = self._results[name]
        if given is not None:
            return read_writable(f'out for "{name}"', given)
        array = self._results[name] = allocate(beside, shape, dtype, order, self.accumulate)
        return array

    def deliver(self) -> Array | tuple[Array, ...]:
        results: tuple[Array, ...] = tuple(self._results.values())
        if self._single:
            return results[0]
        if isinstance(self._out, tuple) and all(entry is not None for entry in self._out):
            return self._out
        return results
