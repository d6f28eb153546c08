"""What a team far larger than this machine does, by counts and never by times."""

import sys
from functools import partial

import numpy as np
import pytest

import convgrad
from convgrad._cpu.runtime.rehearsal import rehearse
from convgrad.ops.explain import _plans
from support.accuracy import same_bits
from support.arrays import FLOAT32, LAYOUTS, Storage, normals
from support.processes import python_output

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
every_order = pytest.mark.parametrize("order", LAYOUTS)


def passes_of(call, threads):
    """The threads and the number of tasks of each pass."""
    with convgrad.threads(threads):
        return [(pass_threads, len(seconds)) for pass_threads, _, seconds in rehearse(call)[1]]


@needs_proc
@pytest.mark.no_sanitizer
def test_a_repeated_call_keeps_its_scratch():
    output = python_output("""
        import re
        import numpy as np
        import convgrad
        from convgrad.ops.explain import _plans

        def mapped_bytes():
            return 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])

        x, w = (np.random.default_rng(0).standard_normal(shape) for shape in ((32, 256, 28, 28), (64, 256, 3, 3)))
        y = np.empty((32, 64, 26, 26))
        with convgrad.threads(64):
            convgrad.conv(x, w[:, :, :1, :1], stride=2)  # starts the threads
            sizes = [mapped_bytes()]
            for _ in range(2):
                convgrad.conv(x, w, out=y)
                sizes.append(mapped_bytes())
            print(_plans(x, w)[0]["scratch"], sizes[1] - sizes[0], sizes[2] - sizes[1])
    """)
    scratch, first_growth, second_growth = map(int, output.split())
    assert scratch > 64 << 20
    assert first_growth > scratch // 2
    assert second_growth < 1 << 20


@needs_proc
def test_a_short_call_starts_no_more_threads_than_it_can_use():
    output = python_output("""
        import os
        import numpy as np
        import convgrad

        others = len(os.listdir("/proc/self/task"))
        with convgrad.threads(64):
            for side in (8, 200):
                convgrad.conv(np.ones((1, 32, side, side), np.float32), np.ones((32, 32, 2, 2), np.float32))
                print(1 + len(os.listdir("/proc/self/task")) - others)
    """)
    short, long = map(int, output.split())
    assert short <= 32
    assert long == 64


@every_order
@pytest.mark.parametrize("threads", [20, 48, 64])
def test_tasks_come_out_even(rng, threads, order):
    x, w = Storage(order).place(normals(rng, (32, 96, 28, 28), FLOAT32)), normals(rng, (96, 96, 1, 1), FLOAT32)
    tasks = passes_of(partial(convgrad.conv, x, w), threads)[-1][1]
    assert tasks / (-(-tasks // threads) * threads) >= 0.85


@pytest.mark.parametrize(
    ("x", "w", "stride", "least_channels"),
    [((32, 256, 56, 56), (512, 256, 1, 1), 2, 128), ((32, 64, 56, 56), (64, 64, 3, 3), 1, 32)],
)
def test_dw_gives_each_thread_one_wide_chunk(x, w, stride, least_channels):
    """Every further chunk would pack an operand again."""
    with convgrad.threads(64):
        plan = _plans(x, w, stride=stride, padding="same")[-1]
    assert plan["tasks"] == 64
    assert int(plan["block"].split()[-2]) >= least_channels


@every_order
def test_a_norm_shares_its_merges_too(rng, order):
    x, norm = Storage(order).place(normals(rng, (32, 256, 14, 14), FLOAT32)), convgrad.BatchNorm.identity(256)
    saved = convgrad.normalize(x, norm)[1]
    for call in (partial(convgrad.normalize, x, norm), partial(convgrad.normalize_grad, saved, x)):
        assert len([tasks for threads, tasks in passes_of(call, 64) if threads > 16 and tasks > 16]) >= 3


@every_order
@pytest.mark.parametrize("batch", [3, 200])
def test_group_norm_in_waves_has_the_bits_of_one_thread(rng, batch, order):
    """With 200 images a split has two of them, or one."""
    x = Storage(order).place(normals(rng, (batch, 4, 128, 129), FLOAT32))
    norm = convgrad.GroupNorm(normals(rng, (4,), FLOAT32), normals(rng, (4,), FLOAT32), 1)

    def both_passes(threads):
        with convgrad.threads(threads):
            y, saved = convgrad.normalize(x, norm, act="relu")
            return [y, *convgrad.normalize_grad(saved, x)]

    assert max(tasks for _, tasks in passes_of(partial(convgrad.normalize, x, norm), 50)) > min(batch, 192)
    assert all(map(same_bits, both_passes(1), both_passes(50)))
    assert np.isfinite(both_passes(50)[1]).all()
