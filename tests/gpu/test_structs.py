"""A kernel's argument is filled by name, in the order of its source. This needs no GPU."""

import struct

import numpy as np
import pytest

from convgrad._gpu.runtime.structs import layout_of
from convgrad._gpu.runtime.views import View

SOURCE = """
enum { X = 1, Y, ARRAYS };
template <int COUNT> struct Steps {
    Number step[COUNT]; // one; or more
};
struct Toy {
    const Element *x, *y;
    struct {
        Number PAIR;
    } axis[MOST_AXES];
    Steps<ARRAYS> steps;
    double scale;

    INLINE Index first() const { return axis[0].start; }
};
KERNEL(4) toy(ARGUMENTS Toy p) {}
"""
FIELDS = {
    "scale": 0.5,
    "steps": {"step": (7, 8, 9)},
    "axis": [{"stop": 2, "start": -1}],
    "y": None,
    "x": View(1, 4096, np.dtype(np.float32)),
}


def packed(folder, fields, pair="start, stop"):
    (folder / "toy.cu").write_text(SOURCE.replace("PAIR", pair))
    return layout_of(folder, "toy.cu", "toy", (("INDEX_BITS", 32), ("MOST_AXES", 2))).pack(fields)


@pytest.mark.parametrize(("pair", "values"), [("start, stop", (-1, 2)), ("stop, start", (2, -1))])
def test_the_source_sets_the_order(tmp_path, pair, values):
    pointer, *rest = packed(tmp_path, FIELDS, pair)
    assert pointer is FIELDS["x"]
    assert b"".join(rest) == struct.pack("8qd", 0, *values, 0, 0, 7, 8, 9, 0.5)


@pytest.mark.parametrize(
    "fault",
    [{"shift": 1}, {"axis": [{"start": 0}]}, {"axis": [{"start": 0, "stop": 0}] * 3}, {"steps": {"step": (7, 8)}}],
    ids=["unknown field", "missing field", "long array", "short array"],
)
def test_what_the_source_does_not_declare_is_refused(tmp_path, fault):
    with pytest.raises(TypeError, match="expected"):
        packed(tmp_path, FIELDS | fault)
