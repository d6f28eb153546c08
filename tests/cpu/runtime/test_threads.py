"""Thread controls, concurrent callers and fork."""

import os
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import convgrad
from support.accuracy import same_bits
from support.arrays import FLOAT32, LAYOUTS, normals
from support.conv_trial import ConvTrial, images_in
from support.layers import FAMILY_LAYERS
from support.processes import python_output

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_threads_nests_and_restores():
    default = convgrad.get_num_threads()
    with convgrad.threads(5):
        with convgrad.threads(3):
            assert convgrad.get_num_threads() == 3
        assert convgrad.get_num_threads() == 5
    assert convgrad.get_num_threads() == default >= 1


def test_threads_restores_after_an_error():
    default = convgrad.get_num_threads()
    with pytest.raises(KeyError), convgrad.threads(default + 1):
        raise KeyError
    assert convgrad.get_num_threads() == default


def test_threads_holds_for_the_calling_thread_only():
    default = convgrad.get_num_threads()
    with convgrad.threads(default + 1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(convgrad.get_num_threads).result() == default


def test_set_num_threads_holds_for_the_whole_process():
    output = python_output("""
        from concurrent.futures import ThreadPoolExecutor
        import convgrad

        convgrad.set_num_threads(5)
        with convgrad.threads(3):
            inside = convgrad.get_num_threads()
        print(inside, convgrad.get_num_threads(), ThreadPoolExecutor(1).submit(convgrad.get_num_threads).result())
    """)
    assert output == "3 5 5"


def test_the_default_follows_openmp_and_threadpoolctl():
    source = """
        import convgrad, threadpoolctl

        with threadpoolctl.threadpool_limits(1):
            limited = convgrad.get_num_threads()
        print(limited, convgrad.get_num_threads())
    """
    assert python_output(source, OMP_NUM_THREADS="3") == "1 3"


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"], ids=repr)
def test_bad_thread_counts(count):
    default = convgrad.get_num_threads()
    with pytest.raises((ValueError, TypeError)):
        convgrad.set_num_threads(count)
    with pytest.raises((ValueError, TypeError)), convgrad.threads(count):
        pass
    assert convgrad.get_num_threads() == default


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_calls_start_as_many_threads_as_asked():
    output = python_output("""
        import os
        import numpy as np
        import convgrad

        x, w = np.ones((16, 32, 40, 40), np.float32), np.ones((32, 32, 2, 2), np.float32)
        others = len(os.listdir("/proc/self/task")) - 1
        for count in (1, 3):
            with convgrad.threads(count):
                convgrad.conv(x, w)
            print(len(os.listdir("/proc/self/task")) - others)
    """)
    assert output.split() == ["1", "3"]


@pytest.mark.parametrize("order", LAYOUTS)
@pytest.mark.parametrize("name", FAMILY_LAYERS)
def test_64_threads_give_the_same_bits(name, order):
    trial = ConvTrial(FAMILY_LAYERS[name], FLOAT32, normals, images_in(order))
    trial.verify("auto", ("y", "dx", "dw", "dbias"), thread_counts=[1, 64])


def test_concurrent_callers_do_not_disturb_each_other():
    trials = [ConvTrial(layer, FLOAT32, normals, {}) for layer in FAMILY_LAYERS.values()]

    def run(trial):
        return list(trial.run("auto", ("y", "dx", "dw")).values())

    alone = list(map(run, trials))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, trials * 4))
    for expected, results in zip(alone * 4, together, strict=True):
        assert all(map(same_bits, expected, results))


def test_many_small_calls_at_once_share_their_operands(rng):
    """Nearly all of their time is the facade's, and the shapes outnumber what its caches hold."""
    w, alpha, norm = normals(rng, (3, 2, 2)), normals(rng, (3,)), convgrad.BatchNorm.identity(3)
    images = [normals(rng, (1, 2, length)) for length in range(3, 303)]

    def run(x):
        y, saved = convgrad.resnet_unit(x, w, norm, mode="frozen")
        return [
            *convgrad.resnet_unit_grad(saved, y)[:2],
            *convgrad.conv_grad(x, w, convgrad.conv(x, w)),
            *convgrad.prelu_grad(y, alpha, y),
            convgrad.col2vol(convgrad.vol2col(x, (2,)), x.shape[2:]),
            convgrad.slice_grad(x[..., 1:], x.shape, np.s_[..., 1:]),
        ]

    alone = list(map(run, images))
    with ThreadPoolExecutor(8) as pool:
        for together in [pool.submit(list, map(run, images)) for _ in range(8)]:
            for expected, results in zip(alone, together.result(), strict=True):
                assert all(map(same_bits, expected, results))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_both_work_after_a_fork():
    output = python_output("""
        import os, signal
        import numpy as np
        import convgrad

        def is_right():
            x, w = np.ones((16, 32, 40, 40), np.float32), np.ones((32, 32, 2, 2), np.float32)
            return bool(np.all(convgrad.conv(x, w, algorithm="direct") == 128))

        convgrad.set_num_threads(2)
        assert is_right()
        child = os.fork()
        if child == 0:
            signal.alarm(60)  # a child that hangs must not outlive the test
            os._exit(0 if is_right() else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), is_right())
    """)
    assert output == "0 True"


def others_run_during(call):
    """Python is told never to switch threads by itself, so another one runs only if the call lets go of the GIL."""
    turns, done, interval = [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not done.wait(1e-4):
            turns.append(None)

    sys.setswitchinterval(1000)
    (thread := threading.Thread(target=take_turns)).start()
    try:
        before = len(turns)
        return any(len(turns) > before for _ in (call() for _ in range(5000)))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.skipif(IS_FREE_THREADED, reason="needs a GIL")
def test_every_kernel_releases_the_gil():
    x, w, bn = np.ones((4, 8, 40, 40)), np.ones((8, 8, 1, 1)), convgrad.BatchNorm.identity(8)
    col, (_, saved) = convgrad.vol2col(x, (1, 1)), convgrad.resnet_unit(x, w, bn)
    calls = [
        partial(convgrad.conv, x, w),
        partial(convgrad.conv_transpose, x, w),
        partial(convgrad.conv_grad, x, w, x),
        partial(convgrad.vol2col, x, (1, 1)),
        partial(convgrad.col2vol, col, (40, 40)),
        partial(convgrad.slice_grad, x, x.shape, ...),
        partial(convgrad.prelu, x, bn.scale),
        partial(convgrad.prelu_grad, x, bn.scale, x),
        partial(convgrad.resnet_unit, x, w, bn),
        partial(convgrad.resnet_unit_grad, saved, x),
    ]
    assert [call.func.__name__ for call in calls if not others_run_during(call)] == []
    assert not others_run_during(lambda: sum(range(1000)))


@pytest.mark.skipif(not IS_FREE_THREADED, reason="needs free-threaded Python")
def test_the_gil_stays_off():
    source = """
        import sys
        import ml_dtypes, numpy as np
        import convgrad, convgrad.ndimage, convgrad.phi

        convgrad.conv(np.ones((1, 1, 3), ml_dtypes.bfloat16), np.ones((1, 1, 2), ml_dtypes.bfloat16))
        print(sys._is_gil_enabled())
    """
    assert python_output(source) == "False"
