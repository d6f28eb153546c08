"""Short passes do without their team while other work holds the cores. The times here are made up."""

from concurrent.futures import ThreadPoolExecutor

from convgrad._cpu.runtime.contention import crowded_at, pretend_pass
from support.processes import python_output

# Prints how often the other threads were woken by 50 short calls, by the same under `threads(2)`, and by 5 long ones.
WAKINGS = """
    import os, re, time
    from pathlib import Path
    import numpy as np
    import convgrad
    from convgrad._cpu.runtime.contention import pretend_pass

    def sleeps():
        time.sleep(0.2)
        others = [task / "status" for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
        return sum(int(re.search(r"\\nvoluntary_ctxt_switches:\\s*(\\d+)", path.read_text())[1]) for path in others)

    def wakings(calls, size):
        x, before = np.ones((1, 64, size, size), np.float32), sleeps()
        for _ in range(calls):
            assert (convgrad.conv(x, np.ones((64, 64, 3, 3), np.float32), algorithm="direct") == 576).all()
        return sleeps() - before

    convgrad.set_num_threads(2)
    wakings(1, 20)
    pretend_pass(time.monotonic() + 1e6, -1)
    print(wakings(50, 20))
    with convgrad.threads(2):
        print(wakings(50, 20))
    print(wakings(5, 300))
"""


def crowded_after(savings, delays):
    """Whether a new caller whose passes saved so much, all at time 0, works alone after each delay."""

    def caller():
        for saved in savings:
            pretend_pass(0, saved)
        return list(map(crowded_at, delays))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(caller).result()


def test_the_time_alone_grows_with_the_losses_until_the_team_pays_again():
    assert crowded_after([-0.004], [0, 0.005]) == [True, False]
    assert crowded_after([-0.004] * 20, [0.1, 0.2]) == [True, False]
    assert crowded_after([*[-0.004] * 20, 1, -0.014], [0, 0.005]) == [True, False]
    assert crowded_after([-60], [0.9, 1.1]) == [True, False]


def test_waking_the_team_is_forgiven_until_it_adds_up():
    assert crowded_after([-1e-4] * 3, [0]) == [False]
    assert crowded_after([-1e-4] * 8, [0]) == [True]


def test_savings_pay_for_one_delay_but_not_for_ever():
    assert crowded_after([100, -0.004], [0]) == [False]
    assert crowded_after([100, *[-0.004] * 3], [0]) == [True]


def test_callers_are_judged_apart():
    assert [crowded_after(savings, [0]) for savings in ([-1], [])] == [[True], [False]]


def test_only_short_passes_without_a_kept_count_give_way():
    output = python_output(WAKINGS, OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")
    short, kept, long = map(int, output.split())
    assert short == 0
    assert kept > 0
    assert long > 0
