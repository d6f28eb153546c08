"""Process pools, pickling, and the limits that a batch system puts on a process."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from textwrap import dedent

import numpy as np
import pytest

import convgrad
from convgrad._cpu.runtime.cores import openmp_runtime
from support.accuracy import same_bits
from support.arrays import normals
from support.processes import TIMEOUT_SECONDS, python_output


def training_step(x, w, bn, shortcut):
    with convgrad.threads(3):
        y, saved = convgrad.resnet_unit(x, w, bn, z=x, shortcut=shortcut, padding=1)
        return y, bn.var, shortcut.bn.var, *convgrad.resnet_unit_grad(saved, y)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_pools_work_after_the_parent_has_run_kernels(method, rng):
    shortcut = convgrad.Shortcut(normals(rng, (32, 16, 2, 2)), convgrad.BatchNorm.identity(32), padding="same")
    step = normals(rng, (4, 16, 30, 30)), normals(rng, (32, 16, 3, 3)), convgrad.BatchNorm.identity(32), shortcut
    expected = training_step(*pickle.loads(pickle.dumps(step)))
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        for job in [pool.submit(training_step, *step) for _ in range(4)]:
            assert all(map(same_bits, job.result(TIMEOUT_SECONDS), expected))
    assert all(map(same_bits, training_step(*step), expected))


@pytest.mark.no_sanitizer
def test_a_forked_child_may_be_the_first_to_import_convgrad():
    """Its parent has started OpenMP's threads, as PyTorch does."""
    program = f"""
        import ctypes, os
        openmp = ctypes.CDLL({openmp_runtime()!r})
        openmp.GOMP_parallel(ctypes.CDLL(None).sched_yield, None, 2, 0)
        if os.fork() == 0:
            import signal, numpy as np, convgrad
            from convgrad._cpu.runtime.team import last_team_size
            signal.alarm(60)
            with convgrad.threads(2):
                y = convgrad.conv(np.ones((4, 32, 64, 64), np.float32), np.ones((32, 32, 3, 3), np.float32))
            print(np.unique(y), last_team_size(), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    assert python_output(program).splitlines() == ["[288.] 2", "0"]


def test_pickles_name_only_what_is_public():
    stored = pickle.dumps(convgrad.Shortcut(np.ones((2, 1, 1)), convgrad.BatchNorm.identity(2), stride=2))
    assert b"convgrad." not in stored
    assert pickle.loads(stored).stride == 2


DIGEST = """
    import hashlib
    import convgrad
    from support.c_calls import OPERATIONS, table_call

    with convgrad.threads(7):
        results = [array for name in OPERATIONS for array in table_call(name, scale=3).expected.values()]
    print(hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest())
"""


def test_a_smaller_team_than_was_asked_for_gives_the_same_bits():
    limits = [{}, {"OMP_THREAD_LIMIT": "1"}, {"OMP_THREAD_LIMIT": "3"}, {"OMP_DYNAMIC": "true"}]
    assert len({python_output(DIGEST, **variables) for variables in limits}) == 1


UNDER_A_LIMIT = """
    import re, resource
    import numpy as np
    import convgrad
    from support import c_table

    def leave_room(mebibytes):
        with open("/proc/self/status") as status:
            used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", status.read())[1])
        resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))

    x, w = np.ones((8, 256, 40, 40), np.float32), np.ones((256, 256, 2, 2), np.float32)
    y = np.zeros((8, 256, 39, 39), np.float32)
"""


@pytest.mark.no_sanitizer
def test_a_failed_allocation_is_reported_and_leaves_the_library_usable():
    source = """
    arguments = c_table.tensor(x), c_table.tensor(w), None, c_table.tensor(y)
    options = c_table.sized(c_table.ConvOptions, window=c_table.window(), groups=1)
    leave_room(1)
    for out in (None, y):
        try:
            convgrad.conv(x, w, out=out)
        except MemoryError as error:
            print(error)
    print(c_table.API.conv(None, *arguments, options), y.max())
    leave_room(1000)
    print(np.unique(convgrad.conv(x, w, out=y)))
    """
    # libomp leaves a second arena of malloc, which would be room that the limit does not see.
    result, scratch, status, afterwards = python_output(UNDER_A_LIMIT + source, MALLOC_ARENA_MAX="1").splitlines()
    assert "the result of shape" in result
    assert "bytes of scratch" in scratch
    assert (status, afterwards) == ("4 0.0", "[1024.]")


@pytest.mark.no_sanitizer
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OMP_STACKSIZE": "1G"},
        {"OMP_STACKSIZE": " 1024 m ", "GOMP_STACKSIZE": "1M"},
        {"OMP_STACKSIZE": "large", "GOMP_STACKSIZE": "1048576"},
        {"GOMP_STACKSIZE": "1073741824B"},
    ],
    ids=str,
)
def test_threads_that_cannot_be_started_are_left_out(variables):
    source = """
    leave_room(100)
    with convgrad.threads(64):
        for _ in range(3):
            print(convgrad.conv(x, w, out=y).min(), y.max())
    """
    assert python_output(UNDER_A_LIMIT + source, **variables).split() == ["1024.0"] * 6


@pytest.mark.no_sanitizer
@pytest.mark.parametrize(("setting", "on_libomp"), [("ulimit -s 262144", 8), ("export OMP_STACKSIZE=256M", 2)])
def test_large_stacks_leave_the_threads_that_fit(setting, on_libomp):
    """The team is the caller, and half of the workers that would fit: four, or three with libomp's malloc arenas.

    libomp takes at most 64 MiB of the ulimit, so then all fit.
    """
    source = """
    import os

    others = len(os.listdir("/proc/self/task")) - 1
    leave_room(4 * 256 + 128)
    with convgrad.threads(8):
        print(np.unique(convgrad.conv(x, w, out=y)), len(os.listdir("/proc/self/task")) - others)
    """
    shell = ["sh", "-c", f'{setting} && exec "$0" -c "$1"']
    launch = f"import os, sys; os.execvp('sh', [*{shell}, sys.executable, {dedent(UNDER_A_LIMIT + source)!r}])"
    assert python_output(launch) == f"[1024.] {3 if 'libgomp' in openmp_runtime() else on_libomp}"
