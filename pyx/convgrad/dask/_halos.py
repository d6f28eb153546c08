"""Gathers a box of a Dask array from the chunks that hold it.

The task that reads the box depends on the whole of the chunk with the largest share, and so runs where that chunk is.
The rest are halos, cut out by tasks of their own so that only they travel. They are passed on axis by axis, the halo
of a later axis taking the earlier ones' edges along, so a volume's chunk needs 6 such tasks and not 26.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from dask.array import Array
from dask.task_spec import List, Task, TaskRef
from numpy.typing import NDArray

import convgrad
from convgrad.dask._axes import parts_of

Graph = dict[Any, Any]
Slices = tuple[slice, ...]


class _Piece(NamedTuple):
    """``box[place] = value_of(key)[inside]``."""

    key: tuple[Any, ...]
    inside: Slices
    place: Slices


class Source:
    """An array to gather from. `graph` receives the tasks that cut halos, named after `name`."""

    def __init__(self, array: Array, name: str, graph: Graph) -> None:
        self._array, self._name, self._graph = array, name, graph
        self._edges = [list(accumulate(chunks, initial=0)) for chunks in array.chunks]

    def gather(self, box: Sequence[range]) -> Task:
        """A task to nest in the one that reads the box."""
        if not all(box):
            return Task(None, np.empty, tuple(map(len, box)), self._array.dtype)
        return _joining(None, box, self._pieces(box, ()))

    def _pieces(self, box: Sequence[range], index: tuple[int, ...]) -> list[_Piece]:
        """Those that make up `box` on the first axes, and the whole of chunk `index` on the others."""
        if not box:
            return [_Piece((self._array.name, *index), (), ())]
        *earlier, cells = box
        (main, inside, place), *others = sorted(
            parts_of(cells, self._edges[len(earlier)]), key=lambda part: part[1].start - part[1].stop
        )
        pieces = [
            _Piece(piece.key, (*piece.inside, inside), (*piece.place, place))
            for piece in self._pieces(earlier, (main, *index))
        ]
        whole = (slice(None),) * len(earlier)
        for chunk, inside, place in others:
            key = self._halo(earlier, inside, (chunk, *index))
            pieces.append(_Piece(key, (*whole, slice(None)), (*whole, place)))
        return pieces

    def _halo(self, earlier: Sequence[range], inside: slice, index: tuple[int, ...]) -> tuple[Any, ...]:
        edges = [edge for cells in earlier for edge in (cells.start, cells.stop)]
        key = (self._name, *edges, inside.start, inside.stop, *index)
        if key not in self._graph:
            pieces = [piece._replace(inside=(*piece.inside, inside)) for piece in self._pieces(earlier, index)]
            self._graph[key] = _joining(key, earlier, pieces)
        return key


def _joining(key: Any, box: Sequence[range], pieces: Sequence[_Piece]) -> Task:
    keys, insides, places = zip(*pieces, strict=True)
    return Task(key, _join, List(*map(TaskRef, keys)), insides, places, tuple(map(len, box)), key is not None)


def _join(
    values: Sequence[Any], insides: Sequence[Slices], places: Sequence[Slices], lengths: Sequence[int], copy: bool
) -> NDArray[Any]:
    """`lengths` are those of the first axes. A halo is always a copy, as a view would keep its chunk in memory."""
    parts = [convgrad.asarray(value, "a chunk")[inside] for value, inside in zip(values, insides, strict=True)]
    if len(parts) == 1 and not copy:
        return parts[0]
    whole = np.empty_like(parts[0], shape=(*lengths, *parts[0].shape[len(lengths) :]))
    for place, part in zip(places, parts, strict=True):
        whole[place] = part
    return whole
