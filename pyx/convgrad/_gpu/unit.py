"""Launches unit.cu, between the fused unit's convolutions, statistics and mask. Images are lifted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convgrad._gpu.conv import gradients, image_pass
from convgrad._gpu.mask import pack_mask
from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import Launches
from convgrad._gpu.runtime.views import CHANNEL, View
from convgrad._gpu.statistics import settle_statistics
from convgrad._gpu.sweep import CHANNEL_SLOTS, Sweep
from convgrad._gpu.totals import add_up, real_type

_MASK_WIDTH = 8
_BRANCH_FIELDS = "conv", "scale", "bias", "mean", "mean_excess", "invstd"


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


def _unit(sweep: Sweep, branches: Sequence[Branch], **others: Any) -> dict[str, Any]:
    """The fields of the kernels' Unit."""
    parts = [{name: getattr(branch, name) for name in _BRANCH_FIELDS} for branch in branches]
    return dict(branch=parts, sweep=sweep.fields, relu=False, accumulate=False) | others


def _launch(sweep: Sweep, name: str, branches: int, fields: dict[str, Any]) -> None:
    sweep.launch("unit.cu", name, fields, 1 + branches, BRANCHES=branches)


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
    settle_statistics(launches, branches, moments, momentum, eps)
    conv = branches[0].conv
    sweep = _sweep(launches, conv, y, z)
    _launch(sweep, "normalise", len(branches), _unit(sweep, branches, y=y, z=z, mask=mask, relu=relu))
    if mask is not None and sweep.width != _MASK_WIDTH and y.size > 0:
        pack_mask(launches, y, mask, conv.order)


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
        _launch(sweep, "norm_sums", len(branches), _unit(sweep, branches, y=dy, z=dz, mask=mask, accumulate=accumulate))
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
        dscale = totals and totals.viewed((), (), index * channels)
        unit = _unit(sweep, [branch], y=dy, z=dconv, mask=mask)
        _launch(sweep, "norm_grad", 1, dict(dbias=totals, dscale=dscale, count=dy.size // channels, unit=unit))
        gradients(launches, branch.x, branch.w, dconv, branch.dx, branch.dw, branch.geometry, accumulate)
