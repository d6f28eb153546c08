"""Index arithmetic for the peers' col2vol."""

from itertools import product

from benchmarks.workloads.layers import Columns

Index = tuple[int | slice, ...]


def tap_indices(layer: Columns) -> list[tuple[Index, Index]]:
    """Per tap, the part of a channels-first volume and the part of the columns that adds to it.

    Clipping here spares the peers a padded volume and the copy that would crop it.
    """

    def along(size: int, outputs: int, tap: int) -> tuple[slice, slice]:
        inside = [o for o in range(outputs) if 0 <= o * layer.stride - layer.padding + tap < size]
        first, last = (o * layer.stride - layer.padding + tap for o in (inside[0], inside[-1]))
        return slice(first, last + 1, layer.stride), slice(inside[0], inside[-1] + 1)

    indices: list[tuple[Index, Index]] = []
    for taps in product(range(layer.kernel), repeat=3):
        cells, positions = zip(*map(along, layer.x[1:], layer.col[4:], taps), strict=True)
        indices.append(((slice(None), *cells), (slice(None), *taps, *positions)))
    return indices
