"""Launches border.cu. Under a padding mode, the other kernels work on a padded copy, or on that copy's gradient."""

import math
from typing import Any

from convgrad._gpu.epilogue import Epilogue
from convgrad._gpu.runtime.arguments import BORDERING, FOLDING
from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import Arguments, Launches, blocks_for
from convgrad._gpu.runtime.views import View, kind_of, merged_axes, walk
from convgrad._gpu.slices import item_variant
from convgrad._gpu.totals import sum_type

_REFLECT, _WRAP = 1, 4  # as in convgrad.h


def padded_scratch(launches: Launches, image: View, geometry: Geometry) -> View:
    return launches.scratch((*image.shape[:2], *[axis.input for axis in geometry.axes]), image.dtype, image.order)


def _fields(source: View, target: View, size: tuple[int, ...], geometry: Geometry) -> dict[str, Any]:
    assert geometry.border
    mode, axes = geometry.border.mode, []
    for length, before, axis, step in zip(size, geometry.border.before, geometry.axes, source.steps[2:], strict=True):
        period = length if mode == _WRAP else max(2 * (length - (mode == _REFLECT)), 1)
        axes.append(dict(period=period, size=length, before=before, padded=axis.input, source_step=step))
    coordinates = [[int(axis == counted) for axis in range(5)] for counted in range(1, 5)]
    elements = merged_axes(target.shape, [target.steps, (*source.steps[:2], 0, 0, 0), *coordinates], target.order)
    return dict(target=target, source=source, axis=axes, mode=mode, elements=walk(elements))


def pad(launches: Launches, image: View, geometry: Geometry) -> View:
    """The image itself, if there is no border."""
    if geometry.border is None:
        return image
    padded = padded_scratch(launches, image, geometry)
    fields = _fields(image, padded, image.shape[2:], geometry)
    arguments = Arguments(BORDERING, fields, max(2 * padded.reach, image.reach), fields["elements"]["rank"])
    launches.add("border.cu", "pad", blocks_for(padded.size), arguments, **item_variant(image, padded))
    return padded


def fold(launches: Launches, padded: View, image: View, geometry: Geometry, epilogue: Epilogue) -> None:
    border = _fields(padded, image, image.shape[2:], geometry)
    reach = max(2 * padded.reach, image.reach, epilogue.bias.reach if epilogue.bias else 0)
    arguments = Arguments(FOLDING, dict(border=border, epilogue=epilogue.fields), reach, border["elements"]["rank"])
    terms = math.prod(whole - inside + 1 for whole, inside in zip(padded.shape, image.shape, strict=True))
    kind, sums = kind_of(image.dtype), sum_type(image.dtype, terms)
    launches.add("border.cu", "fold", blocks_for(image.size), arguments, KIND=kind, SUM=sums, **epilogue.variant)
