"""Launches mask.cu."""

from convgrad._gpu.runtime.launches import Arguments, Launches, blocks_for, ceil_div
from convgrad._gpu.runtime.views import Ints, View, kind_of, merged_axes, walk


def pack_mask(launches: Launches, y: View, mask: View, order: Ints) -> None:
    """The bits follow y's elements in `order`."""
    axes = merged_axes(y.shape, [y.steps], order)
    arguments = Arguments(dict(mask=mask, y=y, order=walk(axes)), y.reach, len(axes))
    launches.add("mask.cu", "pack_mask", blocks_for(ceil_div(y.size, 8)), arguments, KIND=kind_of(y.dtype))


def unpack_mask(launches: Launches, mask: View, flags: View) -> None:
    arguments = Arguments(dict(mask=mask, flags=flags, count=flags.size), flags.size)
    launches.add("mask.cu", "unpack_mask", blocks_for(flags.size), arguments, KIND=0)
