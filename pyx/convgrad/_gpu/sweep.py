"""Plans a pass of sweep.cuh over equally shaped arrays."""

import math
from collections.abc import Sequence
from typing import Any

from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, ceil_div
from convgrad._gpu.runtime.views import Axis, Ints, View, is_aligned, kind_of, merged_axes, walk
from convgrad._gpu.totals import RUN_TERMS, real_type

CHANNEL_SLOTS = (0, 1, 0, 0, 0)
_BLOCKS_PER_MULTIPROCESSOR = 16  # several waves, so that a last partial one costs little
_LEAST_TURNS = 4  # a thread's parameters and sums are worth setting up for this many packs
_COALESCED_PACKS = 32


def _bits_to_cover(count: int) -> int:
    return (max(count, 1) - 1).bit_length()


class Sweep:
    """The first array sets the order of the pass, and an absent one is None.

    `slot_steps` says how the slot moves with each axis. After `launch`, `partial_sums` has the parts of each sum.
    """

    def __init__(
        self,
        launches: Launches,
        arrays: Sequence[View | None],
        slot_steps: Ints,
        slots: int,
        widest: int,
        sums: int = 0,
    ) -> None:
        present = [array for array in arrays if array is not None]
        first = present[0]
        self._launches, self._dtype, self._slots, self._sums = launches, first.dtype, slots, sums
        steps = [slot_steps, *([0] * len(first.shape) if array is None else array.steps for array in arrays)]
        axes = merged_axes(first.shape, steps, first.order) or [Axis(1, (0,) * len(steps))]
        self._slot_step = axes[0].steps[0]

        packs = axes[0].length % widest == 0 and all(
            array is None or (axes[0].steps[at] == 1 and is_aligned(array, [a.steps[at] for a in axes[1:]], widest))
            for at, array in enumerate(arrays, 1)
        )
        self.width = widest if packs else 1
        axes[0] = Axis(axes[0].length // self.width, tuple([step * self.width for step in axes[0].steps]))
        self._kept = [axis for axis in axes if axis.steps[0]]
        self._summed = [axis for axis in axes if not axis.steps[0]]
        self._reach = max(array.reach for array in present)
        self._is_empty = first.size == 0
        self._share_out(math.prod([a.length for a in self._kept]), math.prod([a.length for a in self._summed]))
        shape = 0 if self._is_empty else self._cuts, sums, slots
        self._partials = launches.scratch(shape, real_type(first.dtype)) if sums else None

    def _share_out(self, kept: int, summed: int) -> None:
        all_bits = _bits_to_cover(THREADS)
        # The kept axes get the threads that the summed ones cannot use, and enough to coalesce if they are fastest.
        bits = max(all_bits - _bits_to_cover(ceil_div(summed, _LEAST_TURNS)), 0)
        if self._slot_step:
            bits = max(bits, _bits_to_cover(_COALESCED_PACKS))
        else:
            bits = min(bits, all_bits - _bits_to_cover(min(summed, _COALESCED_PACKS)))
        self._kept_bits = min(bits, _bits_to_cover(kept))
        self._kept_blocks = max(ceil_div(kept, 1 << self._kept_bits), 1)
        summed_threads = THREADS >> self._kept_bits
        wanted_cuts = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * self._launches.device.multiprocessors, self._kept_blocks)
        turns = min(max(ceil_div(summed, summed_threads * wanted_cuts), _LEAST_TURNS), RUN_TERMS)
        self._cut_length = turns * summed_threads
        self._cuts = ceil_div(summed, self._cut_length)

    @property
    def fields(self) -> dict[str, Any]:
        """Of the Sweep within a kernel's struct."""
        return dict(
            kept=walk(self._kept),
            summed=walk(self._summed),
            kept_blocks=self._kept_blocks,
            pieces=self._kept_blocks * self._cuts,
            cut_length=self._cut_length,
            kept_bits=self._kept_bits,
            fastest_is_kept=self._slot_step != 0,
            slot_step=self._slot_step,
            slots=self._slots,
            partials=self._partials,
        )

    def launch(self, file: str, name: str, fields: dict[str, Any], most_sums: int, **variant: Any) -> None:
        """`most_sums` is the most that a kernel of this file takes, so that they are all one variant."""
        if self._is_empty:
            return
        pieces = self._kept_blocks * self._cuts
        reach = self._reach if self._partials is None else max(self._reach, self._partials.reach)
        arguments = Arguments(fields, reach, max(len(self._kept), len(self._summed)))
        shared = most_sums * self.width * THREADS * real_type(self._dtype).itemsize
        self._launches.add(
            file, name, pieces, arguments, shared, KIND=kind_of(self._dtype), WIDTH=self.width, **variant
        )

    def partial_sums(self, index: int | None = None) -> View:
        """[cut][slot] of one sum, or by default [cut][sum and slot] of all."""
        assert self._partials is not None
        cuts, per_cut = self._partials.shape[0], self._sums * self._slots
        if index is None:
            return self._partials.viewed((cuts, per_cut), (per_cut, 1))
        return self._partials.viewed((cuts, self._slots), (per_cut, 1), index * self._slots)
