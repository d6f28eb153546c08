"""Plans and launches the passes of a convolution; gather.cuh has the terms. Images are lifted, and so is w."""

import math
from typing import Any

from convgrad._gpu import border, stencil
from convgrad._gpu.conv_kernel import SLAB, choose_kernel
from convgrad._gpu.epilogue import NO_ACTIVATION, Epilogue
from convgrad._gpu.runtime.arguments import CONVOLUTION
from convgrad._gpu.runtime.geometry import Geometry, WindowAxis
from convgrad._gpu.runtime.launches import THREADS, Arguments, Launches, ceil_div
from convgrad._gpu.runtime.views import BATCH, CHANNEL, Ints, View, kind_of
from convgrad._gpu.statistics import MOMENTS
from convgrad._gpu.totals import RUN_TERMS, add_up, real_type, sum_type
from convgrad._gpu.transpose import dense_copy

CHANNELS_LAST = (0, 2, 3, 4, 1)
_CHANNELS_BEFORE_TERMS = (0, 5, 6, 1, 2, 3, 4)  # in memory, of [cut, *filter_shape]
# In pixels. One float32 accumulator of conv_fma takes them all, where depthwise shares them among 16 or more.
_LONGEST_CUTS = {"conv_fma": 2**11, "conv_mma": 2**13, "depthwise": 2**13}


def _may_skip_cells(axis: WindowAxis) -> bool:
    reached = (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 - axis.before
    return axis.dilation > 1 or reached < axis.input


def _axis_fields(axis: WindowAxis, backward: bool, filter_step: int) -> dict[str, Any]:
    reach = (axis if backward else axis._replace(stride=1, before=0)).phases()
    period, most_taps = reach["period"], ceil_div(axis.kernel, reach["tap_period"])
    source, image = (axis.output, axis.input) if backward else (axis.input, axis.output)
    if backward:
        shifts = dict(origin=0, pixel_shift=1, tap_shift=-(axis.dilation // reach["common"]))
    else:
        shifts = dict(origin=-axis.before, pixel_shift=axis.stride, tap_shift=axis.dilation)
    counts = dict(positions=ceil_div(image, period), phases=min(period, image), taps=(most_taps, max(most_taps - 1, 1)))
    return dict(counts, **shifts, reach=reach, source_length=source, image_length=image, filter_step=filter_step)


class _Pass:
    """Gathers from `source`. `image` is written, or in the filter pass it is dy."""

    def __init__(
        self, launches: Launches, source: View, image: View, geometry: Geometry, backward: bool, for_filter: bool
    ) -> None:
        self.launches, self.geometry, self.backward, self.for_filter = launches, geometry, backward, for_filter
        self.channels = image.shape[CHANNEL]
        self.ins, self.outs = source.shape[CHANNEL] // geometry.groups, self.channels // geometry.groups
        taps = math.prod([axis.kernel for axis in geometry.axes])
        periods = [axis.stride if backward else 1 for axis in geometry.axes]
        self.phases = math.prod(map(min, periods, image.shape[2:]))
        self.pixels = image.shape[BATCH] * math.prod(map(ceil_div, image.shape[2:], periods))
        self.kernel = choose_kernel(
            source,
            self.ins,
            self.outs,
            self.channels,
            self.ins * taps,
            for_filter=for_filter,
            has_warpgroups=launches.device.has_warpgroups,
        )
        self.source = self._in_eights(source)
        self.image = self._in_eights(image) if for_filter else image
        self.ins = self.source.shape[CHANNEL] // geometry.groups
        self.terms, self.pitch = self.ins * taps, self._padded(self.channels)
        self.groups = 1 if self.kernel.name == "depthwise" else geometry.groups
        self.column_tiles = ceil_div(self.channels // self.groups, self.kernel.columns)
        self.row_tiles = ceil_div(self.terms if for_filter else self.pixels, self.kernel.rows)
        self.tiles = self.column_tiles * self.groups * self.phases * self.row_tiles

    def _padded(self, channels: int) -> int:
        return 8 * ceil_div(channels, 8) if self.kernel.name == "conv_mma" else channels

    def _in_eights(self, image: View) -> View:
        if self.kernel.name == "conv_mma" and not image.has_packs(CHANNEL, 8):
            shape = image.shape[BATCH], self._padded(image.shape[CHANNEL]), *image.shape[2:]
            return dense_copy(self.launches, image, CHANNELS_LAST, shape)
        return image

    @property
    def filter_shape(self) -> Ints:
        """That of `_as_kernels_hold`, with the zeros that the tensor cores need."""
        groups = self.geometry.groups
        return *[axis.kernel for axis in self.geometry.axes], self.ins, groups, self.pitch // groups

    def _fields(self) -> dict[str, Any]:
        """Those of CONVOLUTION that the plan settles."""
        source, image, axes = self.source, self.image, []
        for place, axis in enumerate(self.geometry.axes):
            later_taps = math.prod([later.kernel for later in self.geometry.axes[place + 1 :]])
            axes.append(_axis_fields(axis, self.backward, later_taps * self.ins * self.pitch))
        image_pack = 4 if self.for_filter else 16 // image.dtype.itemsize
        whole_packs = self.channels // self.groups % image_pack == 0
        return (
            dict(source=source, image=image, axis=axes, ins=self.ins, outs=self.outs, channels=self.channels)
            | dict(
                pitch=self.pitch,
                pixels=self.pixels,
                terms=self.terms,
                column_tiles=self.column_tiles,
                groups=self.groups,
                row_tiles=self.row_tiles,
            )
            | dict(source_is_planar=source.is_planar, image_is_planar=image.is_planar)
            | dict(source_in_packs=self.ins == self.outs == 1 and source.has_packs(CHANNEL, 4))
            | dict(image_in_packs=whole_packs and image.has_packs(CHANNEL, image_pack))
        )

    def launch(self, filters: View, epilogue: Epilogue, cut_length: int = 0, moments: View | None = None) -> None:
        source, image, kernel, axes = self.source, self.image, self.kernel, self.geometry.axes
        pieces = self.tiles * (filters.shape[0] if self.for_filter else 1)
        views = [view for view in (source, image, filters, epilogue.bias, moments) if view is not None]
        fields = dict(self._fields(), pieces=pieces, cut_length=cut_length, cut_step=self.terms * self.pitch)
        fields |= dict(filter=filters, epilogue=epilogue.fields, moments=moments)
        fields |= dict(skips_cells=self.backward and any(map(_may_skip_cells, axes)))
        reach = max(pieces, *(view.reach for view in views), *(axis.reach for axis in axes))
        arguments = Arguments(CONVOLUTION, fields, reach)

        variant: dict[str, int | str] = {"KIND": kind_of(source.dtype), "FOR_FILTER": int(self.for_filter)}
        variant |= epilogue.variant
        if kernel.name == "conv_fma":
            variant["SOURCE_IS_PLANAR"] = int(source.is_planar)
        else:
            variant["TILE_COLUMNS"] = kernel.columns
        if kernel.name == "conv_mma":
            variant |= dict(WARPGROUPS=int(self.launches.device.has_warpgroups), STAGES=kernel.stages)
            variant |= dict(BLOCKS=kernel.blocks, SOURCE_IS_THIN=int(source.shape[CHANNEL] == 8))
        else:
            # The filter pass is cut short enough as it is, and conv_fma adds up runs, not terms.
            terms = 0 if self.for_filter else self.terms
            variant["SUM"] = sum_type(source.dtype, terms // RUN_TERMS if kernel.name == "conv_fma" else terms)
        shared = kernel.shared_bytes(real_type(source.dtype).itemsize, arguments.index_bits)
        self.launches.add(f"{kernel.name}.cu", kernel.name, pieces, arguments, shared, **variant)


def _as_kernels_hold(w: View, groups: int, backward: bool) -> View:
    """[kd, kh, kw, channel read, group, channel written]"""
    outs = w.shape[0] // groups
    by_group = w.viewed((groups, outs, *w.shape[1:]), (outs * w.steps[0], *w.steps))
    return by_group.transposed((3, 4, 5, 1, 0, 2) if backward else (3, 4, 5, 2, 0, 1))


def image_pass(
    launches: Launches,
    source: View,
    w: View,
    image: View,
    geometry: Geometry,
    *,
    backward: bool = False,
    bias: View | None = None,
    activation: int = NO_ACTIVATION,
    slope: float = 0.0,
    accumulate: bool = False,
    measure: bool = False,
) -> View | None:
    """y from x, or going backward dx from dy. Returns the moments of its tiles, if it is to `measure` any."""
    if image.size == 0:
        return None
    epilogue = Epilogue(bias, activation, slope, accumulate)
    if backward and geometry.border:
        # The epilogue waits for the fold, which finishes the sums.
        padded = border.padded_scratch(launches, image, geometry)
        image_pass(launches, source, w, padded, geometry._replace(border=None), backward=True)
        border.fold(launches, padded, image, geometry, epilogue)
        return None
    source = border.pad(launches, source, geometry)
    if backward and stencil.suits(image, source, geometry):
        stencil.backward(launches, None, w, source, image, None, geometry, epilogue)
        return None
    if not (backward or measure) and geometry.axes[2].stride == 1 and stencil.suits(source, image, geometry):
        stencil.forward(launches, source, w, image, geometry, epilogue)
        return None
    plan = _Pass(launches, source, image, geometry, backward, for_filter=False)
    filters = dense_copy(launches, _as_kernels_hold(w, geometry.groups, backward), shape=plan.filter_shape)
    moments = launches.scratch((plan.channels, plan.row_tiles), MOMENTS) if measure else None
    plan.launch(filters, epilogue, moments=moments)
    return moments


def filter_pass(launches: Launches, x: View, dy: View, dw: View, geometry: Geometry, accumulate: bool) -> None:
    """The sum over pixels is cut until no part is long enough to lose accuracy, and the last wave is full."""
    plan = _Pass(launches, x, dy, geometry, backward=False, for_filter=True)
    wave = plan.kernel.blocks * launches.device.multiprocessors  # of blocks that run at once
    fewest_cuts = max(ceil_div(plan.pixels, _LONGEST_CUTS[plan.kernel.name]), 1)
    cuts = ceil_div(fewest_cuts * plan.tiles, wave) * wave // plan.tiles
    cut_length = max(ceil_div(plan.pixels, cuts * SLAB) * SLAB, THREADS)
    shape = ceil_div(plan.pixels, cut_length), *plan.filter_shape
    partials = launches.scratch(shape, real_type(dy.dtype), _CHANNELS_BEFORE_TERMS)
    plan.launch(partials, Epilogue(), cut_length)
    held = _as_kernels_hold(dw, geometry.groups, False)
    add_up(launches, partials.viewed((partials.shape[0], *held.shape), partials.steps), held, accumulate)


def gradients(
    launches: Launches,
    x: View,
    w: View,
    dy: View,
    dx: View | None,
    dw: View | None,
    geometry: Geometry,
    accumulate: bool,
) -> None:
    """x is read only for dw, and w only for dx."""
    if geometry.border and dx:
        image_pass(launches, dy, w, dx, geometry, backward=True, accumulate=accumulate)
        dx = None
    if dw is not None:
        x = border.pad(launches, x, geometry)
    if dw is not None and stencil.suits(x, dy, geometry):
        stencil.backward(launches, x, dx and w, dy, dx, dw, geometry, Epilogue(accumulate=accumulate))
        return
    if dx is not None:
        image_pass(launches, dy, w, dx, geometry, backward=True, accumulate=accumulate)
    if dw is not None:
        filter_pass(launches, x, dy, dw, geometry, accumulate)
