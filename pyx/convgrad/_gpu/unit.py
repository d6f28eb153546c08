"""Launches the fused unit: the convolutions, statistics.cu, unit.cu and mask.cu. Images are lifted."""

from collections.abc import Sequence
from dataclasses import dataclass

from convgrad._gpu.runtime.arguments import Arguments, ceil_div, kind_of
from convgrad._gpu.conv import Moments, gradients, image_pass
from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import THREADS, Launches, blocks_for
from convgrad._gpu.sweep import CHANNEL_SLOTS, Sweep
from convgrad._gpu.totals import add_up, real_type
from convgrad._gpu.runtime.views import CHANNEL, View, merged_axes

_MASK_WIDTH = 8


@dataclass
class Branch:
    """As in convgrad_branch. `conv`, `mean` and `invstd` are dense."""

    geometry: Geometry
    x: View
    w: View
    conv: View
    mean: View
    invstd: View
    dx: View | None
    dw: View | None
    scale: View
    bias: View | None
    running_mean: View | None
    running_var: View | None
    dscale: View | None
    dbias: View | None
    mean_excess: View | None = None  # what rounding took off the mean


def scratch_state(launches: Launches, y: View) -> tuple[View, View, View]:
    """`conv`, `mean` and `invstd` for inference, which saves none."""
    mean, invstd = (launches.scratch((y.shape[CHANNEL],), real_type(y.dtype)) for _ in range(2))
    return launches.scratch(y.shape, y.dtype, y.order), mean, invstd


def _sweep(launches: Launches, conv: View, y: View, z: View | None, sums: int = 0) -> Sweep:
    widest = 2 if conv.dtype.itemsize == 8 else _MASK_WIDTH
    return Sweep(launches, [conv, y, z], CHANNEL_SLOTS, conv.shape[CHANNEL], widest, sums)


def _launch(
    sweep: Sweep,
    name: str,
    arguments: Arguments,
    branches: Sequence[Branch],
    arrays: tuple[View, View | None, View | None],
    relu: bool = False,
    accumulate: bool = False,
) -> None:
    """`arrays` are the kernel's y, z and mask."""
    for branch in branches:
        arguments.pointers(branch.conv).vector(branch.scale).vector(branch.bias)
        arguments.pointers(branch.mean, branch.mean_excess, branch.invstd)
    arguments.pointers(*arrays).numbers(relu, accumulate)
    sweep.launch("unit.cu", name, arguments, 1 + len(branches), BRANCHES=len(branches))


def _settle_statistics(
    launches: Launches, branches: Sequence[Branch], moments: Sequence[Moments | None], momentum: float, eps: float
) -> None:
    conv = branches[0].conv
    channels = conv.shape[CHANNEL]
    for branch in branches:
        branch.mean_excess = launches.scratch((channels,), branch.mean.dtype)
    running = [view for branch in branches for view in (branch.running_mean, branch.running_var) if view is not None]
    arguments = Arguments(max(2 * channels, conv.reach, *(view.reach for view in running)))
    for index in 0, -1:
        branch, measured = branches[index], moments[index]
        arguments.numbers(*((0, 0, 0) if measured is None else (measured.view.address, *measured[1:])))
        arguments.vector(branch.running_mean).vector(branch.running_var)
        arguments.pointers(branch.mean, branch.mean_excess, branch.invstd)
    pieces = len(branches) * channels
    arguments.divisors(channels).numbers(pieces, conv.size // channels).doubles(momentum, eps)
    launches.add("statistics.cu", "statistics", pieces, arguments, 8 * THREADS, KIND=kind_of(branches[0].mean.dtype))


def forward(
    launches: Launches,
    branches: Sequence[Branch],
    z: View | None,
    y: View,
    mask: View | None,
    *,
    training: bool,
    relu: bool,
    momentum: float,
    eps: float,
) -> None:
    moments = [image_pass(launches, b.x, b.w, b.conv, b.geometry, measure=training) for b in branches]
    _settle_statistics(launches, branches, moments, momentum, eps)
    conv = branches[0].conv
    sweep = _sweep(launches, conv, y, z)
    _launch(sweep, "normalise", sweep.arguments(), branches, (y, z, mask), relu)
    if mask is not None and sweep.width != _MASK_WIDTH and y.size > 0:
        axes = merged_axes(y.shape, [y.steps], conv.order)
        arguments = Arguments(y.reach, len(axes)).pointers(mask, y).walk(axes, 1)
        launches.add("mask.cu", "pack_mask", blocks_for(ceil_div(y.size, 8)), arguments, KIND=kind_of(y.dtype))


def backward(
    launches: Launches,
    branches: Sequence[Branch],
    mask: View | None,
    dy: View,
    dz: View | None,
    *,
    training: bool,
    accumulate: bool,
) -> None:
    conv, channels = branches[0].conv, dy.shape[CHANNEL]
    convolved = [(at, b) for at, b in enumerate(branches, 1) if b.dx is not None or b.dw is not None]
    wanted = [(0, b.dbias) for b in branches] + [(at, b.dscale) for at, b in enumerate(branches, 1)]
    totals = launches.scratch((1 + len(branches), channels), real_type(dy.dtype)) if training and convolved else None
    if totals is not None or dz is not None or any(result is not None for _, result in wanted):
        sweep = _sweep(launches, conv, dy, dz, 1 + len(branches))
        _launch(sweep, "norm_sums", sweep.arguments(), branches, (dy, dz, mask), accumulate=accumulate)
        for index, result in wanted:
            if result is not None:
                add_up(launches, sweep.partial_sums(index), result, accumulate)
        if totals is not None:
            add_up(launches, sweep.partial_sums(), totals, False)
    if not convolved:
        return
    dconv = launches.scratch(conv.shape, conv.dtype, conv.order)
    sweep = _sweep(launches, conv, dy, dconv)
    for index, branch in convolved:
        arguments = sweep.arguments().pointers(totals, totals and totals.viewed((), (), index * channels))
        _launch(sweep, "norm_grad", arguments.doubles(dy.size // channels), [branch], (dy, dconv, mask))
        gradients(launches, branch.x, branch.w, dconv, branch.dx, branch.dw, branch.geometry, accumulate)


def unpack_mask(launches: Launches, mask: View, flags: View) -> None:
    arguments = Arguments(flags.size).pointers(mask, flags).numbers(flags.size)
    launches.add("mask.cu", "unpack_mask", blocks_for(flags.size), arguments, KIND=0)
