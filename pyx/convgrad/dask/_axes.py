"""Index arithmetic along one axis: how results are chunked, and which cells each chunk reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

Chunks = tuple[int, ...]


class Reach(NamedTuple):
    """What a chunk of the result needs of the other side of the convolution."""

    source: range  # the cells that it reads
    padding: tuple[int, int]  # of the input side, in the chunk's own call
    covered: slice  # its cells that the call writes; no window reaches the rest


def ranges_of(chunks: Chunks) -> list[range]:
    return [range(start, end) for start, end in pairwise(accumulate(chunks, initial=0))]


def parts_of(cells: range, edges: Sequence[int]) -> list[tuple[int, slice, slice]]:
    """For each chunk that holds some of these cells: its number, where they lie in it, and where among the cells."""
    parts = []
    for chunk in range(bisect_right(edges, cells.start) - 1, bisect_left(edges, cells.stop)):
        start, end = max(cells.start, edges[chunk]), min(cells.stop, edges[chunk + 1])
        if start < end:
            inside = slice(start - edges[chunk], end - edges[chunk])
            parts.append((chunk, inside, slice(start - cells.start, end - cells.start)))
    return parts


@dataclass(frozen=True)
class Axis:
    """Output ``o`` reads `span` inputs from ``o * stride - before`` on. The defaults pair cells one to one."""

    inputs: int
    outputs: int
    span: int = 1
    stride: int = 1
    before: int = 0

    def output_chunks(self, chunks: Chunks) -> Chunks:
        """Each output goes with the chunk of inputs under the middle of its window."""
        shift = self.before - (self.span - 1) // 2
        return _chunks_at([-((-edge - shift) // self.stride) for edge in accumulate(chunks[:-1])], self.outputs)

    def input_chunks(self, chunks: Chunks) -> Chunks:
        """Cuts half way between the middles of the windows on either side, which `output_chunks` turns into these."""
        shift = self.before - (self.span - self.stride) // 2
        return _chunks_at([edge * self.stride - shift for edge in accumulate(chunks[:-1])], self.inputs)

    def reach_of_outputs(self, outputs: range) -> Reach:
        start, end = self._window(outputs)
        inputs = range(max(start, 0), min(end, self.inputs))
        if not inputs:
            return Reach(range(0), (end - start, 0), slice(None))
        return Reach(inputs, (inputs.start - start, end - inputs.stop), slice(None))

    def reach_of_inputs(self, inputs: range) -> Reach:
        first = max(-((self.span - 1 - inputs.start - self.before) // self.stride), 0)
        outputs = range(first, min((inputs.stop - 1 + self.before) // self.stride + 1, self.outputs))
        if not inputs or not outputs:
            return Reach(range(0), (0, 0), slice(0, 0))
        start, end = self._window(outputs)
        low, high = max(start, inputs.start), min(end, inputs.stop)
        return Reach(outputs, (low - start, end - high), slice(low - inputs.start, high - inputs.start))

    def _window(self, outputs: range) -> tuple[int, int]:
        return outputs.start * self.stride - self.before, (outputs.stop - 1) * self.stride - self.before + self.span


def _chunks_at(edges: Sequence[int], length: int) -> Chunks:
    inner = sorted({edge for edge in edges if 0 < edge < length})
    return tuple(end - start for start, end in pairwise([0, *inner, length]))
