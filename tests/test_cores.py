"""The cores that a call may use: affinity, a container's quota, and sharing with other callers."""

import os
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import convgrad
from convgrad._cpu import team
from convgrad._cpu.quota import quota_cores
from support import c_table
from support.processes import python_output

needs_two_cores = pytest.mark.skipif(convgrad.get_num_threads() < 2, reason="needs two cores")

V1, V2 = "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n0::/\n", "0::/pods/a\n"
QUOTAS = {
    "no cgroups": (None, {}, None),
    "unlimited": (V2, {"pods/a/cpu.max": "max 100000\n"}, None),
    "own group": (V2, {"pods/a/cpu.max": "300000 100000\n"}, 3),
    "a tighter parent": (V2, {"pods/a/cpu.max": "800000 100000\n", "pods/cpu.max": "100000 50000\n"}, 2),
    "a fraction": ("0::/\n", {"cpu.max": "25000 100000\n"}, 1),
    "v1 unlimited": (V1, {"cpu/docker/a/cpu.cfs_quota_us": "-1\n", "cpu/docker/a/cpu.cfs_period_us": "100000\n"}, None),
    "v1 seen from inside": (V1, {"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
}


@pytest.mark.parametrize("case", QUOTAS)
def test_reading_the_quota(case, tmp_path):
    groups, files, expected = QUOTAS[case]
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    assert quota_cores(tmp_path) == expected


@needs_two_cores
@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"OMP_NUM_THREADS": "3"}, "3")])
def test_the_quota_lowers_the_default_alone(variables, expected):
    source = """
        import pathlib

        files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "50000 100000"}
        read_text = pathlib.Path.read_text
        pathlib.Path.read_text = lambda path, *a, **k: files.get(str(path)) or read_text(path, *a, **k)
        import convgrad

        print(convgrad.get_num_threads())
    """
    assert python_output(source, **variables) == expected


@needs_two_cores
def test_affinity_counts_also_when_it_is_set_after_the_import():
    source = """
        import os
        import convgrad

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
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
        from test_cores import another_call_running, team_size

        with another_call_running():
            if os.fork() == 0:
                os._exit(team_size() != convgrad.get_num_threads())
            print(os.wait()[1])
    """
    assert python_output(source) == "0"
