"""Hostile arguments for the C table. `make sanitize` turns any stray access or overflow here into a failure.

A valid call is mutated. Each tensor then gets memory of exactly the extent that it claims, since a false address is
the one mistake that no library can catch. A call that claims too much for that is made as a dry run.
"""

import ctypes as c
from math import prod

import numpy as np
import pytest
from hypothesis import settings

from support import c_table
from support.arrays import FLOAT_TYPES
from support.c_calls import OPERATIONS, table_call
from support.c_table import API, CANCELLED, OK, ints

HOSTILE = [0, -1, -2, 63, 64, 65, 255, 2**15, 2**31 - 1, 2**31, 2**32, 2**40, 2**61, 2**62, 2**63 - 1, -(2**63)]
LARGEST_TENSOR = 2**22
GIVE_UP = c_table.Poll(lambda _: 1)


def number(rng, near):
    choice = rng.random()
    if choice < 0.4:
        return HOSTILE[rng.integers(len(HOSTILE))]
    return int(rng.integers(6)) if choice < 0.7 else int(near) + int(rng.integers(-3, 4))


def slots(value):
    """Every place in an argument that holds a number or may hold NULL, as (container, key)."""
    if isinstance(value, c.Array):
        yield from ((value, index) for index in range(len(value)))
    elif isinstance(value, c.Structure):
        for name, kind in value._fields_:
            if kind is c_table.Ints:
                yield from slots(value.storage[name])
            if issubclass(kind, c.Array | c.Structure):
                yield from slots(getattr(value, name))
            elif name not in ("data", "byte_offset"):
                yield value, name


def lengthen_arrays(call):
    """So that a mutated rank cannot make the library read past the end of a list."""
    for struct in (*call.tensors.values(), call.arguments["options"]):
        rank = getattr(struct, "ndim", 2)
        names = [name for name, kind in struct._fields_ if kind is c_table.Ints]
        struct.storage = {}
        for name in names:
            whole = ints(*getattr(struct, name)[:rank], *[1] * (64 - rank))
            setattr(struct, name, whole)
            struct.storage[name] = (c.c_int64 * rank).from_buffer(whole)
    for name, value in call.arguments.items():
        if isinstance(value, c.Array):
            call.arguments[name] = ints(*[*value, 1][:3])


def mutate(rng, value):
    places = list(slots(value))
    container, key = places[rng.integers(len(places))]
    if isinstance(key, int):
        container[key] = number(rng, container[key])
    elif isinstance(old := getattr(container, key), float):
        setattr(container, key, rng.choice([np.nan, np.inf, -1, -0.0, 1e-320, 1, 1e300]))
    elif key == "size":  # an odd one, as a later version's would claim memory that the struct has not
        container.size = number(rng, old) | 1
    else:
        setattr(container, key, number(rng, old) if isinstance(old, int) else None)


def refit(call, rng):
    """Reshapes the tensor that depends on the others, so that strange geometry gets past the checks."""
    given, answer = call.arguments, c_table.Shape()
    query, arguments, dependent = {
        "conv": (API.conv_shape, "x w", "y"),
        "conv_grad": (API.conv_shape, "x w", "dy"),
        "conv_transpose": (API.conv_transpose_shape, "y w size", "x"),
        "vol2col": (API.vol2col_shape, "vol kernel", "col"),
        "col2vol": (API.col2vol_shape, "col size", "vol"),
    }.get(call.operation, (None, "", ""))
    shapes = {}
    if query and query(None, *map(given.get, arguments.split()), given["options"], answer) == OK:
        shapes[dependent] = answer
    twins = {"dx": "x", "dw": "w", "dalpha": "alpha"} | ({"y": "x", "dy": "x"} if "prelu" in call.operation else {})
    shapes |= {name: call.tensors[model] for name, model in twins.items() if model in call.tensors}
    for name, model in shapes.items():
        if name in call.tensors and call.tensors[name].shape and model.shape and 0 <= model.ndim <= 64:
            call.tensors[name].ndim, call.tensors[name].strides = model.ndim, None
            for axis in range(model.ndim):
                call.tensors[name].shape[axis] = model.shape[axis]
    for described in call.tensors.values():
        if rng.random() < 0.7:
            described.strides = None


def give_memory(described):
    """Returns the memory, or None if the tensor claims too much."""
    size, low, high = max(described.dtype.bits * described.dtype.lanes // 8, 1), 0, 1
    if described.shape and 0 <= described.ndim <= 64:
        shape = described.shape[: described.ndim]
        if min(shape, default=1) < 1:
            high = 0
        elif not described.strides:
            high = prod(shape)
        else:
            reaches = [(length - 1) * described.strides[axis] for axis, length in enumerate(shape)]
            low, high = sum(min(reach, 0) for reach in reaches), 1 + sum(max(reach, 0) for reach in reaches)
    if (high - low) * size > LARGEST_TENSOR:
        return None
    memory = np.full((high - low) * size, 0x3C, np.uint8)
    described.data, described.byte_offset = memory.ctypes.data, -low * size
    return memory


def fuzzed_call(operation, seed):
    rng = np.random.default_rng(seed)
    call = table_call(operation, FLOAT_TYPES[seed % 4], seed, scale=0)
    lengthen_arrays(call)
    others = [value for name, value in call.arguments.items() if value is not None and name not in call.tensors]
    for _ in range(rng.integers(1, 4)):
        group = others if rng.random() < 0.5 else list(call.tensors.values())
        value = group[rng.integers(len(group))]
        mutate(rng, value.storage["shape"] if isinstance(value, c_table.Tensor) and rng.random() < 0.5 else value)
    if rng.random() < 0.8:
        refit(call, rng)
    return call, int(rng.choice([0, 1, 3]))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_hostile_arguments(operation):
    outcomes = set()
    for seed in range(5 * settings.default.max_examples):
        call, threads = fuzzed_call(operation, seed)
        memory = [give_memory(described) for described in call.tensors.values()]
        dry_run = any(block is None for block in memory)
        status = call.run(threads=threads, dry_run=dry_run, poll=GIVE_UP)
        assert OK <= status <= CANCELLED, seed
        assert bool(call.message) == (status != OK), seed
        if dry_run or status not in (OK, CANCELLED):
            assert all((block == 0x3C).all() for block in memory if block is not None), seed
        outcomes.add(status == OK)
    assert outcomes == {True, False}
