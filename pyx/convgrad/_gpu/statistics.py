"""Launches measure.cu and statistics.cu. Moments are [slot][part] of the struct in moments.cuh."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convgrad._gpu.runtime.arguments import MEASUREMENT, STATISTICS
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, bits_to_cover
from convgrad._gpu.runtime.views import Axis, Ints, View, kind_of, walk
from convgrad._gpu.sweep import sweep_over

MOMENTS = np.dtype((np.void, 32))
_VECTORS = "running_mean", "running_var", "mean", "mean_excess", "invstd"


def measure(launches: Launches, x: View, slot_steps: Ints, slots: int) -> View | None:
    sweep = sweep_over(launches, [x], slot_steps, slots, 1, MOMENTS)
    sweep.launch("measure.cu", "measure_slots", MEASUREMENT, dict(x=x, sweep=sweep.fields), 1)
    return sweep.partial_sums(0, (slots,)).transposed((1, 0)) if x.size else None


def _parts(moments: View | None, group_size: int) -> dict[str, Any]:
    if moments is None:
        return dict(moments=None, group_step=0, parts=walk([Axis(0, (0,))]))
    axes = [Axis(group_size, moments.steps[:1]), Axis(moments.shape[1], moments.steps[1:])]
    return dict(moments=moments, group_step=group_size * moments.steps[0], parts=walk(axes))


def settle_statistics(
    launches: Launches,
    branches: Sequence[Any],
    moments: Sequence[View | None],
    group_size: int,
    momentum: float,
    eps: float,
) -> None:
    """Gives each of the unit's branches its `mean_excess` too."""
    mean, entries = branches[0].mean, []
    if mean.size == 0:
        return
    for branch, measured in zip(branches, moments, strict=True):
        branch.mean_excess = launches.scratch(mean.shape, mean.dtype)
        entries.append(_parts(measured, group_size) | {name: getattr(branch, name) for name in _VECTORS})
    views = [view for entry in entries for view in entry.values() if isinstance(view, View)]
    pieces, parts = len(branches) * mean.size, max(entry["parts"]["count"] for entry in entries)
    fields = dict(branch=(entries[0], entries[-1]), groups=mean.size, pieces=pieces, momentum=momentum, eps=eps)
    fields["threads"] = min(1 << bits_to_cover(parts), THREADS)
    arguments = Arguments(STATISTICS, fields, max(pieces, *(view.reach for view in views)))
    launches.add("statistics.cu", "statistics", pieces, arguments, MOMENTS.itemsize * THREADS, KIND=kind_of(mean.dtype))
