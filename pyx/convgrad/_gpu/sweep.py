"""Plans a pass of sweep.cuh over equally shaped arrays."""

import math
from collections.abc import Sequence
from typing import Any

from convgrad._core.order import dense_steps
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, bits_to_cover, ceil_div
from convgrad._gpu.runtime.structs import Struct
from convgrad._gpu.runtime.views import WIDEST_PACK, Axis, DType, Ints, View, is_aligned, kind_of, merged_axes, walk
from convgrad._gpu.totals import RUN_TERMS, real_type

CHANNEL_SLOTS = (0, 1, 0, 0, 0)
_BLOCKS_PER_MULTIPROCESSOR = 16  # several waves, so that a last partial one costs little
_LEAST_TURNS = 4  # a thread's parameters and sums are worth setting up for this many packs
_COALESCED_PACKS = 32


def sweep_over(
    launches: Launches,
    arrays: Sequence[View | None],
    slot_steps: Ints,
    slots: int,
    sums: int = 0,
    sum_dtype: DType | None = None,
) -> "Sweep":
    """The first array sets the order and the type, and an absent one is None. `slot_steps` move the slot."""
    present = [array for array in arrays if array is not None]
    first, widest = present[0], WIDEST_PACK // present[0].dtype.itemsize
    steps = [slot_steps, *([0] * len(first.shape) if array is None else array.steps for array in arrays)]
    axes = merged_axes(first.shape, steps, first.order) or [Axis(1, (0,) * len(steps))]
    packs = axes[0].length % widest == 0 and all(
        array is None or (axes[0].steps[at] == 1 and is_aligned(array, [a.steps[at] for a in axes[1:]], widest))
        for at, array in enumerate(arrays, 1)
    )
    reach = max(array.reach for array in present)
    return Sweep(launches, axes, first.dtype, widest if packs else 1, reach, (sums, slots), sum_dtype)


class Sweep:
    """`axes` run from the fastest, and their first step is the slot's. `sums` is their count, and that of the slots.

    A pack adds `terms` to each sum. After `launch`, `partial_sums` has the parts of the sums.
    """

    def __init__(
        self,
        launches: Launches,
        axes: Sequence[Axis],
        dtype: DType,
        width: int,
        reach: int,
        sums: tuple[int, int],
        sum_dtype: DType | None = None,
        terms: int = 1,
    ) -> None:
        self._launches, self._dtype, self._reach, (self._sums, self._slots) = launches, dtype, reach, sums
        self.axes, self.width, self._slot_step = axes, width, axes[0].steps[0]
        self._sum_dtype = sum_dtype or real_type(dtype)
        self._least_turns, self._most_turns = ceil_div(_LEAST_TURNS, terms), RUN_TERMS // terms
        packs = [Axis(axes[0].length // width, tuple([step * width for step in axes[0].steps])), *axes[1:]]
        self._kept = [axis for axis in packs if axis.steps[0]]
        self._summed = [axis for axis in packs if not axis.steps[0]]
        self._is_empty = any(axis.length == 0 for axis in axes)
        self._share_out(math.prod([a.length for a in self._kept]), math.prod([a.length for a in self._summed]))
        shape = 0 if self._is_empty else self._cuts, *sums
        self._partials = launches.scratch(shape, self._sum_dtype) if self._sums else None

    def _share_out(self, kept: int, summed: int) -> None:
        all_bits = bits_to_cover(THREADS)
        # The kept axes get the threads that the summed ones cannot use, and enough to coalesce if they are fastest.
        bits = max(all_bits - bits_to_cover(ceil_div(summed, self._least_turns)), 0)
        if self._slot_step:
            bits = max(bits, bits_to_cover(_COALESCED_PACKS))
        else:
            bits = min(bits, all_bits - bits_to_cover(min(summed, _COALESCED_PACKS)))
        self._kept_bits = min(bits, bits_to_cover(kept))
        self._kept_blocks = max(ceil_div(kept, 1 << self._kept_bits), 1)
        summed_threads = THREADS >> self._kept_bits
        wanted_cuts = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * self._launches.device.multiprocessors, self._kept_blocks)
        turns = min(max(ceil_div(summed, summed_threads * wanted_cuts), self._least_turns), self._most_turns)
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

    def launch(
        self,
        file: str,
        name: str,
        struct: Struct,
        fields: dict[str, Any],
        most_sums: int,
        slot_values: int = 0,
        work_bytes: int = 0,
        **variant: Any,
    ) -> None:
        """`most_sums` is the most that a kernel of this file takes, so that they are all one variant.

        `slot_values` is how many it reads for a slot, and `work_bytes` the shared memory that it uses in between.
        """
        if self._is_empty:
            return
        pieces = self._kept_blocks * self._cuts
        reach = self._reach if self._partials is None else max(self._reach, self._partials.reach)
        arguments = Arguments(struct, fields, reach, max(len(self._kept), len(self._summed)))
        shared = max(max(most_sums * self.width, slot_values) * THREADS * self._sum_dtype.itemsize, work_bytes)
        self._launches.add(
            file, name, pieces, arguments, shared, KIND=kind_of(self._dtype), WIDTH=self.width, **variant
        )

    def partial_sums(self, index: int | None, shape: Ints) -> View:
        """[cut, *shape], where the shape holds the slots of one sum in C order, or with None those of all."""
        assert self._partials is not None
        steps = self._sums * self._slots, *dense_steps(shape)
        return self._partials.viewed((self._partials.shape[0], *shape), steps, (index or 0) * self._slots)
