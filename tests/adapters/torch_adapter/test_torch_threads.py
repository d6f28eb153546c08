"""`enable` among threads and across forks."""

import threading

import torch
from torch.nn import functional
from torch.testing import assert_close

import convgrad.torch as ct
from support.processes import python_output


def test_switching_while_another_thread_is_in_a_kernel():
    x, w = torch.ones(4, 32, 40, 40), torch.ones(32, 32, 3, 3)
    inside, results = threading.Event(), []

    def convolve():
        inside.set()
        results.extend(functional.conv2d(x, w) for _ in range(20))

    with ct.enable():
        (worker := threading.Thread(target=convolve)).start()
        inside.wait()
    worker.join()
    assert_close(results, [torch.full((4, 32, 38, 38), 288.0)] * 20)


TOGGLING = """
    import os, threading, torch, convgrad.torch as ct
    from torch.nn import functional

    torch.set_num_threads(1)
    x, w, results, done = torch.ones(2, 8, 9, 9), torch.ones(8, 8, 3, 3), set(), threading.Event()

    def convolve():
        results.add(functional.conv2d(x, w).mean().item())

    def keep_convolving():
        while not done.is_set():
            convolve()

    def keep_toggling(algorithm):
        while not done.is_set():
            with ct.enable(algorithm), ct.report():
                convolve()

    threads = [threading.Thread(target=keep_convolving) for _ in range(2)]
    threads += [threading.Thread(target=keep_toggling, args=(name,)) for name in ("auto", "direct")]
    for thread in threads:
        thread.start()
    statuses = set()
    for _ in range(30):
        if os.fork() == 0:
            with ct.enable(), ct.report() as report:
                convolve()
            ct.disable()
            os._exit(results != {72.0} or [entry.reason for entry in report.entries] != [None])
        statuses.add(os.wait()[1])
    done.set()
    for thread in threads:
        thread.join()
    print(results, statuses, ct.is_enabled())
"""


def test_threads_switch_and_convolve_while_another_forks():
    assert python_output(TOGGLING) == "{72.0} {0} False"
