"""The cores that a call may use: affinity, a container's quota, and sharing with other callers."""

import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from convgrad._cpu.runtime.system import listed_cache_bytes, quota_cores

import convgrad
from convgrad._cpu.runtime import system, team
from convgrad._cpu.runtime.cores import openmp_runtime
from support import c_table
from support.processes import python_output

needs_two_cores = pytest.mark.skipif(convgrad.get_num_threads() < 2, reason="needs two cores")


def usable_cores():
    return min(len(os.sched_getaffinity(0)), quota_cores() or 1024)


def mount(kind, point, top="/"):
    return f"36 27 0:32 {top} {point} rw,relatime shared:9 - {kind} {kind} rw\n"


def v1_quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": f"{microseconds}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


V1, V2 = "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n0::/\n", "0::/pods/a\n"
USUAL = mount("ext4", "/") + mount("cgroup2", "/sys/fs/cgroup")
TIGHTER_PARENT = {"sys/fs/cgroup/pods/a/cpu.max": "800000 100000\n", "sys/fs/cgroup/pods/cpu.max": "100000 50000\n"}
# The process's groups, its mounts, their files, and the cores.
QUOTAS = {
    "no cgroups": (None, None, {}, 0),
    "unlimited": (V2, USUAL, {"sys/fs/cgroup/pods/a/cpu.max": "max 100000\n"}, 0),
    "own group": (V2, USUAL, {"sys/fs/cgroup/pods/a/cpu.max": "300000 100000\n"}, 3),
    "a tighter parent": (V2, USUAL, TIGHTER_PARENT, 2),
    "a fraction": ("0::/\n", USUAL, {"sys/fs/cgroup/cpu.max": "25000 100000\n"}, 1),
    "mounted elsewhere": (V2, mount("cgroup2", r"/run/my\040cg"), {"run/my cg/pods/a/cpu.max": "300000 100000"}, 3),
    "mounted from a parent on": (V2, mount("cgroup2", "/cg", "/pods"), {"cg/a/cpu.max": "300000 100000"}, 3),
    "another group's mount": (V2, mount("cgroup2", "/cg", "/pods/b"), {"cg/cpu.max": "300000 100000"}, 0),
    "v1 unlimited": (V1, mount("cgroup", "/cg/cpu"), v1_quota("cg/cpu/docker/a", -1), 0),
    "v1 beside v2": (V1, USUAL + mount("cgroup", "/cg/cpu,cpuacct"), v1_quota("cg/cpu,cpuacct/docker/a", 200000), 2),
    "v1 seen from inside": (V1, mount("cgroup", "/cg/cpu", "/docker/a"), v1_quota("cg/cpu", 250000), 3),
}


def write_files(root, files):
    for name, text in files.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)


@pytest.mark.parametrize("case", QUOTAS)
def test_reading_the_quota(case, tmp_path):
    groups, mounts, files, expected = QUOTAS[case]
    write_files(tmp_path, files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts})
    assert quota_cores(tmp_path) == expected


def test_reading_the_caches(tmp_path):
    assert listed_cache_bytes(1, tmp_path) == 0
    caches = [("1\n", "Instruction\n", "32K\n"), ("1\n", "Data\n", "64K\n"), ("2\n", "Unified\n", "1024K\n")]
    for index, facts in enumerate([*caches, ("3\n", "Unified\n", None)]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}"
        write_files(folder, dict(zip(("level", "type", "size"), facts, strict=True)))
    assert [listed_cache_bytes(level, tmp_path) for level in (1, 2, 3)] == [64 << 10, 1 << 20, 0]


def test_the_caches_are_the_first_cores_whichever_core_asks(monkeypatch):
    monkeypatch.setattr(system, "listed_cache_bytes", lambda level: 1000 * level)
    assert [system.data_cache_bytes(level) for level in (1, 2)] == [1000, 2000]


# What importing Paddle does: it loads OpenMP, and then sets the variable.
LIKE_PADDLE = f"import ctypes, os; ctypes.CDLL({openmp_runtime()!r}).omp_get_max_threads(); "
LIKE_PADDLE += "os.environ.setdefault('OMP_NUM_THREADS', '1')"


@needs_two_cores
@pytest.mark.parametrize("first", ["", LIKE_PADDLE], ids=["alone", "after Paddle"])
@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"OMP_NUM_THREADS": "3,1"}, "3")])
def test_the_quota_lowers_the_default_alone(first, variables, expected):
    source = f"""
        import pathlib

        files = {{"/proc/self/cgroup": "0::/", "/proc/self/mountinfo": {USUAL!r}, "/sys/fs/cgroup/cpu.max": "1 2"}}
        read_text = pathlib.Path.read_text
        pathlib.Path.read_text = lambda path, *a, **k: files.get(str(path)) or read_text(path, *a, **k)
        {first}
        import convgrad

        print(convgrad.get_num_threads())
    """
    assert python_output(source, **variables) == expected


@needs_two_cores
@pytest.mark.parametrize(
    "first", ["", LIKE_PADDLE, pytest.param("import paddle", marks=pytest.mark.peers)], ids=["alone", "like", "Paddle"]
)
def test_affinity_counts_also_when_it_is_narrowed_after_the_import(first):
    source = f"""
        {first}
        import os
        import convgrad

        print(convgrad.get_num_threads())
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(convgrad.get_num_threads())
    """
    assert python_output(source).split() == [str(usable_cores()), "1"]


@needs_two_cores
@pytest.mark.parametrize("variables", [{}, {"OMP_NUM_THREADS": "1"}])
def test_affinity_counts_also_when_it_is_widened_after_the_import(variables):
    source = """
        import os

        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        from cpu.runtime.test_cores import team_size

        print(team_size())
        os.sched_setaffinity(0, cores)
        print(team_size())
    """
    assert python_output(source, **variables).split() == ["1", "1" if variables else str(usable_cores())]


@needs_two_cores
@pytest.mark.parametrize("variables", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}], ids=str)
def test_a_caller_that_openmp_has_bound_keeps_its_team(variables):
    source = "from cpu.runtime.test_cores import team_size; print(team_size(), team_size())"
    assert python_output(source, **variables).split() == [str(usable_cores())] * 2


@needs_two_cores
def test_a_limit_from_before_the_import_is_not_taken_for_the_default():
    source = f"""
        import ctypes

        ctypes.CDLL({openmp_runtime()!r}).omp_set_num_threads(1)
        import convgrad

        print(convgrad.get_num_threads())
    """
    assert python_output(source) == "1"


@contextmanager
def another_call_running(threads=0):
    """Holds a call inside its poll callback, where it keeps its cores without using them."""
    started, may_end = threading.Event(), threading.Event()
    poll = c_table.Poll(lambda _: started.set() or may_end.wait())
    endless = c_table.tensor(np.broadcast_to(np.float32(1), (2**30, 3, 2**14)))
    alpha, dalpha = (c_table.tensor(np.ones(3, np.float32)) for _ in range(2))
    context, options = c_table.sized(c_table.Context, threads=threads, poll=poll), c_table.sized(c_table.PreluOptions)
    arguments = context, endless, alpha, endless, None, dalpha, options
    (thread := threading.Thread(target=c_table.API.prelu_grad, args=arguments)).start()
    try:
        assert started.wait(60)
        yield
    finally:
        may_end.set()
        thread.join()


def team_size():
    convgrad.conv(np.ones((2, 8, 40, 40)), np.ones((8, 8, 3, 3)))
    return team.last_team_size()


@needs_two_cores
@pytest.mark.skipif("OMP_NUM_THREADS" in os.environ, reason="needs the default to be the cores")
def test_callers_share_the_cores():
    cores = convgrad.get_num_threads()
    assert team_size() == cores
    with another_call_running():
        assert team_size() == 1
        with convgrad.threads(3):
            assert team_size() == 3
    with another_call_running(threads=1):
        assert team_size() == (cores + 1) // 2
    assert team_size() == cores


@needs_two_cores
def test_a_forked_child_does_not_share_with_the_calls_of_its_parent():
    source = """
        import os
        import convgrad
        from cpu.runtime.test_cores import another_call_running, team_size

        with another_call_running():
            if os.fork() == 0:
                os._exit(team_size() != convgrad.get_num_threads())
            print(os.wait()[1])
    """
    assert python_output(source) == "0"
