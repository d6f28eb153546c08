"""The switch behind the adapters' `enable`, among threads and across forks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from convgrad._adapter.switch import Switch
from support.processes import python_output


@pytest.mark.parametrize("before", [None, "direct"])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_blocks_of_several_threads_may_end_in_any_order(order, before):
    applied, algorithms = [None], ["auto", "direct", "auto"]
    switch = Switch(applied.append)
    if before:
        switch.enable(before)
    entered, may_end = threading.Semaphore(0), [threading.Event() for _ in algorithms]

    def block(index):
        with switch.enable(algorithms[index]):
            entered.release()
            may_end[index].wait()

    with ThreadPoolExecutor(3) as pool:
        blocks, seen = [], []
        for index in range(3):
            blocks.append(pool.submit(block, index))
            entered.acquire()
        for index in order:
            may_end[index].set()
            blocks[index].result()
            seen.append((switch.algorithm, applied[-1]))
    latest = [algorithms[max(order[ended:])] for ended in (1, 2)]
    assert seen == [(each, each) for each in (*latest, before)]


def test_a_block_undoes_what_its_own_thread_switched_within_it():
    switch = Switch(lambda _: None)
    with switch.enable("auto"):
        _kept = switch.enable("direct")
    assert switch.algorithm is None


def test_a_child_may_switch_though_it_was_forked_during_a_switch():
    program = """
        import os, threading, time
        from convgrad._adapter.switch import Switch

        switching = threading.Event()
        switch = Switch(lambda _: (switching.set(), time.sleep(0.2)))
        threading.Thread(target=switch.enable, args=("auto",)).start()
        switching.wait()
        if os.fork() == 0:
            inherited = switch.algorithm
            switch.disable()
            os._exit((inherited, switch.algorithm) != ("auto", None))
        print(os.wait()[1])
    """
    assert python_output(program) == "0"
