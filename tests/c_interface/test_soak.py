"""Random valid and invalid calls at once from short-lived threads, both Python's and C's."""

import ctypes as c
import gc
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import convgrad
from support import c_table
from support.accuracy import BOUNDS, same_bits
from support.arrays import FLOAT_TYPES, LAYOUTS, normals
from support.c_calls import FAULTS, OPERATIONS, table_call
from support.conv_trial import ConvTrial, images_in
from support.layers import MEDIUM_LAYERS

CALLS_A_ROUND = 12
SOAK_SECONDS = 600
MIB = 2**20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt
PR_SET_THP_DISABLE = 41  # an option of Linux's prctl


class Prepared(c.Structure):
    _fields_ = (("api", c.c_void_p), ("operation", c.c_char_p), ("arguments", c.c_void_p * 8), ("status", c.c_int))


@pytest.fixture(scope="module")
def make_calls(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("soak") / "pthreads.so", Path(__file__).with_name("pthreads.c")
    command = ["cc", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", f"-I{convgrad.get_include()}", source]
    subprocess.run([*command, "-o", library], check=True, env=os.environ | {"LD_PRELOAD": ""})
    return c.CDLL(library).make_calls


def pick(rng, choices):
    return list(choices)[rng.integers(len(choices))]


def from_c(make_calls, calls, rng):
    prepared, statuses = (Prepared * len(calls))(), []
    for call, slot in zip(calls, prepared, strict=True):
        call.context = c_table.sized(c_table.Context, threads=pick(rng, (0, 0, 1, 3)))
        spoil, status, _ = pick(rng, FAULTS.values()) if rng.random() < 0.3 else (id, c_table.OK, "")
        spoil(pick(rng, call.tensors.values()))
        statuses.append(status)
        slot.api, slot.operation, slot.status = c.addressof(c_table.API), call.operation.encode(), -1
        for index, argument in enumerate((call.context, *call.arguments.values())):
            slot.arguments[index] = None if argument is None else c.addressof(argument)
    assert make_calls(prepared, len(calls)) == len(calls)
    for call, slot, status in zip(calls, prepared, statuses, strict=True):
        assert slot.status == status, call.message
        assert call.wrote_nothing() if status else call.matches_facade()


def repeats_the_serial_bits(recipe, serial):
    again = table_call(*recipe)
    assert all(same_bits(again.expected[name], array) for name, array in serial.expected.items())


def agrees_with_the_reference(rng):
    dtype = pick(rng, FLOAT_TYPES)
    trial = ConvTrial(pick(rng, MEDIUM_LAYERS.values()), dtype, normals, images_in(pick(rng, LAYOUTS)))
    for name, result in trial.run("auto", ("y", "dx", "dw")).items():
        trial.expected[name].assert_within(BOUNDS["auto"][dtype], result, name)


def is_refused(rng):
    x, w, out = np.ones((2, 3, 9)), np.ones((3, 3, 1)), np.zeros((2, 3, 9))
    mistakes = [
        lambda: convgrad.conv(x, w, stride=2, out=out),
        lambda: convgrad.conv_grad(x, w, out, out=(out, None)),
        lambda: convgrad.prelu(x, np.ones(4), out=out),
        lambda: convgrad.slice_grad(x, out.shape, 5, out=out),
        lambda: convgrad.col2vol(x.astype(complex), (9,), out=out),
        lambda: convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(4), out=out),
    ]
    with pytest.raises((ValueError, TypeError, IndexError), match="expected"):
        pick(rng, mistakes)()
    assert not out.any()


def one_round(make_calls, seed):
    rng = np.random.default_rng(seed)
    recipes = [
        (pick(rng, OPERATIONS), pick(rng, FLOAT_TYPES), (seed, index), pick(rng, (1, 1, 2, 3)))
        for index in range(CALLS_A_ROUND)
    ]
    calls = [table_call(*recipe) for recipe in recipes]
    with ThreadPoolExecutor(16) as pool:
        jobs = [pool.submit(repeats_the_serial_bits, *pair) for pair in zip(recipes, calls, strict=True)]
        jobs += [pool.submit(from_c, make_calls, calls, *rng.spawn(1))]
        jobs += [pool.submit(job, *rng.spawn(1)) for job in (agrees_with_the_reference, is_refused, is_refused)]
    for job in jobs:
        job.result()


@pytest.mark.parametrize("seed", range(8))
def test_mixed_callers_get_the_bits_of_a_serial_run(make_calls, seed):
    one_round(make_calls, seed)


def keep_free_memory_out_of_the_footprint():
    libc = c.CDLL(None)
    # malloc_trim skips the free top of a thread's arena, which can grow to 64 MiB unless it has a limit.
    assert libc.mallopt(M_TRIM_THRESHOLD, 128 * 1024)
    assert libc.mallopt(M_MMAP_THRESHOLD, 16 * MIB)  # with that limit set, this no longer adapts by itself
    # NumPy asks for huge pages under a large array. Once it is freed, a few bytes in its place would hold 2 MiB.
    assert libc.prctl(PR_SET_THP_DISABLE, *map(c.c_ulong, (1, 0, 0, 0))) == 0


def footprint():
    """Resident bytes, once malloc has returned what is free; threads; memory mappings."""
    gc.collect()
    c.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    resident, threads = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) for field in ("VmRSS", "Threads"))
    return 1024 * resident, threads, len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.soak
def test_ten_minutes(make_calls):
    keep_free_memory_out_of_the_footprint()
    samples, rounds, end = [], 0, time.monotonic() + SOAK_SECONDS
    while time.monotonic() < end:
        one_round(make_calls, rounds := rounds + 1)
        if rounds % 10 == 0:
            samples.append(footprint())
    _, early, _, late = (np.median(quarter, axis=0) for quarter in np.array_split(samples, 4))
    print(f"\n{rounds} rounds of {2 * CALLS_A_ROUND + 3} callers")
    for name, (resident, threads, mappings) in (("second", early), ("last", late)):
        print(f"{name} quarter: {resident / MIB:.1f} MiB resident, {threads:.0f} threads, {mappings:.0f} mappings")
    assert np.all(late - early <= (8 * MIB, 2, 20))
