"""Hypothesis strategies for geometry and memory layout."""

import numpy as np
from hypothesis import strategies as st

from support.arrays import FLOAT_TYPES, LAYOUTS, Storage
from support.layers import Layer

float_types = st.sampled_from(FLOAT_TYPES)
layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**16)
generators = seeds.map(np.random.default_rng)


def storages(ndim, *, repeats=False):
    """Dense about half of the time, since dense operands take paths of their own. `repeats` allows zero strides."""
    step = st.sampled_from([1, 1, 1, 1, -1, -1, 2, -3] + [0] * repeats)
    offset = st.sampled_from([0, 0, 1, 5])
    dense = st.builds(Storage, order=layouts, offset=offset)
    scattered = st.builds(
        Storage,
        order=layouts | st.permutations(range(ndim)).map(tuple),
        steps=st.tuples(*[step] * ndim),
        margin=st.sampled_from([0, 0, 1, 3]),
        offset=offset,
        stray_strides=st.booleans(),
    )
    return dense | scattered


@st.composite
def windows(draw, *, well_covered=False):
    """(size, kernel, geometry). `well_covered` asks for at least 8 outputs that read no padding."""
    rank = draw(st.integers(1, 3))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank) | values.map(lambda value: (value,) * rank))

    kernel = per_axis(st.sampled_from([3, 1, 2, 3, 4, 5, 7][: 8 - rank]))
    stride = per_axis(st.sampled_from([1, 1, 1, 2, 2, 3, 4]))
    dilation = per_axis(st.sampled_from([1, 1, 1, 2, 3]))
    cells = st.integers(0, 5 - rank)
    padding = draw(st.sampled_from(["same", "valid", None, None, None])) or per_axis(st.tuples(cells, cells))
    size = []
    for axis in range(rank):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        if well_covered:
            least = span + stride[axis] * (7, 2, 1)[rank - 1]
        else:
            least = {"same": 1, "valid": span}.get(padding) or max(1, span - sum(padding[axis]))
        spare = (70, 20, 9)[rank - 1] if axis == rank - 1 else 10 // rank
        size.append(least + draw(st.integers(0, spare)))
    return tuple(size), kernel, {"stride": stride, "padding": padding, "dilation": dilation}


# (groups, inputs per group, outputs per group)
channel_plans = st.one_of(
    st.tuples(st.just(1), st.integers(1, 20), st.integers(1, 36)),
    st.tuples(st.integers(2, 3), st.integers(1, 9), st.integers(1, 18)),
    st.tuples(st.integers(1, 35), st.just(1), st.sampled_from([1, 1, 2, 3])),
    st.tuples(st.integers(16, 18), st.integers(2, 4), st.integers(1, 4)),
)


@st.composite
def layers(draw, *, well_covered=False):
    size, kernel, geometry = draw(windows(well_covered=well_covered))
    groups, inputs, outputs = draw(channel_plans)
    batch = draw(st.integers(2, 3) if well_covered else st.sampled_from([1, 1, 1, 2, 2, 2, 3, 5, 0]))
    return Layer((batch, groups * inputs, *size), (groups * outputs, inputs, *kernel), **geometry)
