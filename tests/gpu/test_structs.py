"""A kernel's argument is filled by name, in the order in which the compiler is given its fields. This needs no GPU."""

import struct

import numpy as np
import pytest

from convgrad._gpu.runtime.structs import DOUBLE, NUMBER, Array, Struct, pointer
from convgrad._gpu.runtime.views import View

STEPS = Struct("Steps", step=Array(NUMBER, "ARRAYS"))
FIELDS = {
    "scale": 0.5,
    "steps": {"step": (7, 8, 9)},
    "axis": [{"stop": 2, "start": -1}],
    "y": None,
    "x": View(1, 4096, np.dtype(np.float32)),
}
CONSTANTS = {"MOST_AXES": 2}


def toy(pair=("start", "stop")):
    axis = Array(Struct(**dict.fromkeys(pair, NUMBER)), "MOST_AXES", may_be_short=True)
    return Struct("Toy", x=pointer("const Element"), y=pointer("Element"), axis=axis, steps=STEPS.of(3), scale=DOUBLE)


@pytest.mark.parametrize(("pair", "values"), [(("start", "stop"), (-1, 2)), (("stop", "start"), (2, -1))])
def test_the_definition_sets_the_order_for_both_sides(pair, values):
    first, *rest = toy(pair).pack(FIELDS, CONSTANTS)
    assert first is FIELDS["x"]
    assert b"".join(rest) == struct.pack("8qd", 0, *values, 0, 0, 7, 8, 9, 0.5)
    axis = f"struct {{ Number {pair[0]}; Number {pair[1]}; }} axis[MOST_AXES]"
    assert toy(pair).declare_fields() == f"const Element * x; Element * y; {axis}; Steps<3> steps; double scale"


def test_none_is_a_struct_of_zeros():
    assert b"".join(toy().pack(None, CONSTANTS)) == bytes(80)


@pytest.mark.parametrize(
    "fault",
    [{"shift": 1}, {"axis": [{"start": 0}]}, {"axis": [{"start": 0, "stop": 0}] * 3}, {"steps": {"step": (7, 8)}}],
    ids=["unknown field", "missing field", "long array", "short array"],
)
def test_what_is_not_as_defined_is_refused(fault):
    with pytest.raises(TypeError, match="expected"):
        toy().pack(FIELDS | fault, CONSTANTS)
