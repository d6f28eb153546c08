"""Launches unit.cu, between the convolutions, statistics and mask of a unit or of `normalize`. Images are lifted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convgrad._core.order import dense_steps
from convgrad._gpu.conv import CHANNELS_LAST, gradients, image_pass
from convgrad._gpu.epilogue import SMOOTH_ACTIVATIONS
from convgrad._gpu.mask import pack_mask
from convgrad._gpu.runtime.arguments import BRANCH, UNIT
from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import Launches, ceil_div
from convgrad._gpu.runtime.views import BATCH, CHANNEL, View
from convgrad._gpu.statistics import measure, settle_statistics
from convgrad._gpu.sweep import Sweep, sweep_over
from convgrad._gpu.totals import add_up, real_type

VECTORS = "scale", "bias", "running_mean", "running_var", "mean", "invstd", "dscale", "dbias"
_FLAG = np.dtype(np.bool_)


class Convolution(NamedTuple):
    geometry: Geometry
    x: View
    w: View
    dw: View | None


@dataclass
class Branch:
    """As in _core/problem.pxd. In `normalize` there is no convolution, and `conv` is x."""

    conv: Any  # this and the statistics are None in inference, until they get scratch
    dx: View | None
    convolution: Convolution | None
    scale: View | None
    bias: View | None
    running_mean: View | None
    running_var: View | None
    mean: Any
    invstd: Any
    dscale: View | None
    dbias: View | None
    mean_excess: View | None = None  # what rounding took off the mean


@dataclass
class Unit:
    """Going backward, `y` is dy. Unless `by_pixels` says, the mask follows `conv` in memory."""

    launches: Launches
    branches: Sequence[Branch]
    y: View
    z: View | None
    mask: View | None
    by_pixels: bool | None
    training: bool
    per_image: bool
    group_size: int
    activation: int
    slope: float

    def __post_init__(self) -> None:
        self._channels = self.y.shape[CHANNEL]
        self._images = self.y.shape[BATCH] if self.per_image else 1  # that have slots, and bytes of the mask, apart
        self._slots = self._images * self._channels
        self._slot_steps = self._channels if self.per_image else 0, 1, 0, 0, 0
        self._is_smooth = self.activation in SMOOTH_ACTIVATIONS
        self._groups = (self._slots // self.group_size,)
        for branch in self.branches:
            branch.conv = branch.conv or self.launches.scratch(self.y.shape, self.y.dtype, self.y.order)
            branch.mean, branch.invstd = self._statistic(branch.mean), self._statistic(branch.invstd)

    def _statistic(self, given: View | None = None) -> View | None:
        return given.reshaped(self._groups) if given else self.launches.scratch(self._groups, real_type(self.y.dtype))

    def _bits(self) -> View | None:
        """The place of each element's bit in the mask, as the steps of an image."""
        if self.mask is None:
            return None
        conv = self.branches[0].conv
        steps = dense_steps(conv.shape, CHANNELS_LAST if self.by_pixels else None)
        image_step = 8 * ceil_div(steps[BATCH], 8) if self.per_image else steps[BATCH]
        return View(0, 0, _FLAG).viewed(conv.shape, conv.steps if self.by_pixels is None else (image_step, *steps[1:]))

    def _sweep(self, out: View | None = None, sums: int = 0) -> Sweep:
        arrays = [self.branches[0].conv, self.y, self.z, out, self._bits()]
        return sweep_over(self.launches, arrays, self._slot_steps, self._slots, sums)

    def _launch(self, name: str, sweep: Sweep, branches: Sequence[Branch], **others: Any) -> None:
        fields = dict(
            branch=[{field: getattr(branch, field) for field in BRANCH.fields} for branch in branches],
            y=self.y,
            z=self.z,
            out=None,
            mask=self.mask,
            flags=None,
            sums=(None, None),
            group_size=self.group_size,
            channels=self._channels,
            activation=self.activation,
            accumulate=False,
            slope=self.slope,
            count=self.y.size // max(*self._groups, 1),
            sweep=sweep.fields,
        )
        variant = dict(BRANCHES=len(branches), SMOOTH=int(self._is_smooth))
        sweep.launch("unit.cu", name, UNIT, fields | others, 1 + len(branches), 3 + 3 * len(branches), **variant)

    def _prepare(self, branch: Branch) -> View | None:
        """Computes `conv`, if there is a convolution, and in training returns its moments."""
        if branch.convolution:
            geometry, x, w, _ = branch.convolution
            return image_pass(self.launches, x, w, branch.conv, geometry, measure=self.training)
        return measure(self.launches, branch.conv, self._slot_steps, self._slots) if self.training else None

    def forward(self, momentum: float, eps: float) -> None:
        moments = [self._prepare(branch) for branch in self.branches]
        settle_statistics(self.launches, self.branches, moments, self.group_size, momentum, eps)
        sweep = self._sweep()
        fastest, *others = sweep.axes
        in_bytes = sweep.width > 1 and fastest.length % 8 == 0 and all(axis.steps[-1] % 8 == 0 for axis in others)
        if self.mask is None or in_bytes or self.y.size == 0:
            self._launch("normalise", sweep, self.branches)
            return
        row = self.y.size // self._images
        flags = self.launches.scratch((self._images, 8 * ceil_div(row, 8)), _FLAG)
        self._launch("normalise", sweep, self.branches, flags=flags)
        pack_mask(self.launches, flags.viewed((self._images, row), flags.steps), self.mask)

    def backward(self, dz: View | None, accumulate: bool) -> None:
        numbered = list(enumerate(self.branches, 1))
        passed_on = [(at, b) for at, b in numbered if b.dx or (b.convolution and b.convolution.dw)]
        wanted = [(0, b.dbias) for b in self.branches if b.dbias] + [(at, b.dscale) for at, b in numbered if b.dscale]
        summing = self._sweep(dz, len(numbered) + 1)
        if dz or wanted or (self.training and passed_on):
            self._launch("norm_sums", summing, self.branches, out=dz, accumulate=accumulate)
        for index, result in wanted:
            add_up(self.launches, summing.partial_sums(index, (self._images, self._channels)), result, accumulate)

        conv, scratch = self.branches[0].conv, None
        for index, branch in passed_on:
            sums = [self._group_sums(summing, at, branch.scale) if self.training else None for at in (0, index)]
            # A smooth activation's argument takes both branches.
            branches = [branch, *(b for b in self.branches if b is not branch and self._is_smooth)]
            if branch.convolution is None:
                self._launch(
                    "norm_grad", self._sweep(branch.dx), branches, out=branch.dx, sums=sums, accumulate=accumulate
                )
                continue
            scratch = scratch or self.launches.scratch(conv.shape, conv.dtype, conv.order)
            self._launch("norm_grad", self._sweep(scratch), branches, out=scratch, sums=sums)
            geometry, x, w, dw = branch.convolution
            gradients(self.launches, x, w, scratch, branch.dx, dw, geometry, accumulate)

    def _group_sums(self, summing: Sweep, index: int, scale: View | None) -> View:
        """One of the sweep's sums, times the scale, over each group."""
        groups = self._images, self._channels // self.group_size
        partials = summing.partial_sums(index, (*groups, self.group_size)).transposed((0, 3, 1, 2))
        weights = scale and scale.viewed(partials.shape, (0, scale.steps[0], 0, self.group_size * scale.steps[0]))
        totals = self.launches.scratch(groups, partials.dtype)
        add_up(self.launches, partials, totals, False, weights)
        return totals
