"""Launches statistics.cu."""

from collections.abc import Sequence
from typing import Any

from convgrad._gpu.conv import Moments
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches
from convgrad._gpu.runtime.views import CHANNEL, kind_of

_VECTORS = "running_mean", "running_var", "mean", "mean_excess", "invstd"


def settle_statistics(
    launches: Launches, branches: Sequence[Any], moments: Sequence[Moments], momentum: float, eps: float
) -> None:
    """Gives each of the unit's branches its `mean_excess` too."""
    conv, parts = branches[0].conv, []
    channels = conv.shape[CHANNEL]
    for branch, measured in zip(branches, moments, strict=True):
        branch.mean_excess = launches.scratch((channels,), branch.mean.dtype)
        parts.append(measured._asdict() | {name: getattr(branch, name) for name in _VECTORS})
    running = [view.reach for branch in branches for view in (branch.running_mean, branch.running_var)]
    pieces, count = len(branches) * channels, conv.size // channels
    fields = dict(branch=(parts[0], parts[-1]), channels=channels, pieces=pieces, count=count)
    arguments = Arguments(dict(fields, momentum=momentum, eps=eps), max(2 * channels, conv.reach, *running))
    launches.add("statistics.cu", "statistics", pieces, arguments, 8 * THREADS, KIND=kind_of(branches[0].mean.dtype))
