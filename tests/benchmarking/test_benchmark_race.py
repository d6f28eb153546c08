"""The race: turns, checks, and the contenders' processes."""

from contextlib import closing
from dataclasses import replace
from math import nan
from pathlib import Path

import fake_contenders
import numpy as np
import pytest
from fake_contenders import case_of, contender, state_of

from benchmarks.measure import checks
from benchmarks.measure import race as race_module
from benchmarks.measure.process import Processes
from benchmarks.measure.race import race
from benchmarks.measure.suite import DEFAULT_ALLOCATOR, Contender, Suite

IN_PROCESSES = Suite("", "", turn_seconds=0)
HERE = replace(IN_PROCESSES, in_this_process=True)


def timings_of(case, rounds=3, suite=HERE):
    with closing(Processes(suite, threads=1)) as processes:
        return {entry.timing.label: entry.timing for entry in race(case, processes, rounds).entries}


def test_contenders_take_turns():
    log = []
    timings = timings_of(case_of(contender("a", seconds=(1, 2, 3), log=log), contender("b", seconds=(7,), log=log)))
    assert log == [1, 7, 1, 7, 1, 7]
    assert (timings["a"].rounds, timings["b"].rounds) == ([1, 2, 3], [7, 7, 7])


def test_only_peers_that_are_far_behind_leave_the_race():
    peers = [contender(f"peer {seconds}", "peer", seconds=(seconds,)) for seconds in (1, 2, 4, 6)]
    timings = timings_of(case_of(*peers, contender("ours", seconds=(100,))), rounds=5)
    assert [len(timing.rounds) for timing in timings.values()] == [5, 5, 2, 1, 5]


@pytest.mark.parametrize(
    ("result", "reason"),
    [((1, 2, 3.1), "is off by 2.7e-02"), ((1, 2, nan), "is off by nan"), ((1, 2), "has shape (2,) instead of (3,)")],
)
def test_a_wrong_result_is_not_timed(result, reason):
    log = []
    timings = timings_of(case_of(contender("wrong", result=result, log=log), contender("right")))
    assert (timings["wrong"].failure, timings["wrong"].rounds, log) == (
        f"wrong by reference: result 0 {reason}",
        [],
        [],
    )
    assert (timings["right"].failure, len(timings["right"].rounds)) == ("", 3)


def test_a_result_with_no_reference_is_not_timed():
    broken = Contender("reference", lambda: 1 / 0)
    timing = timings_of(case_of(contender("ours"), references=[broken]))["ours"]
    assert timing.failure.startswith("not checked, as reference gave no result (ZeroDivisionError")
    assert not timing.rounds


def test_a_second_reference_can_overrule_the_first():
    references = [contender("float32", result=(1, 2, 4)), contender("float64")]
    timings = timings_of(case_of(contender("right"), contender("wrong", result=(1, 2, 5)), references=references))
    assert not timings["right"].failure
    assert "wrong by float64" in timings["wrong"].failure


def test_a_library_with_no_way_to_do_the_case_is_left_out():
    assert list(timings_of(case_of(Contender("unable", lambda: None), contender("ours")))) == ["ours"]


@pytest.mark.parametrize("place", [0, 50_000, -1])
def test_a_sketch_shows_one_wrong_element_at_about_its_size(rng, place):
    right = rng.standard_normal(100_000)
    wrong = right.copy()
    wrong[place] += 10
    sketched = checks.relative_norm(checks.sketch(wrong), checks.sketch(right))
    assert sketched == pytest.approx(checks.relative_norm(wrong, right), rel=0.5)


def test_entries_that_are_not_finite_have_to_be_the_same_ones():
    expected = np.array([3, nan, 4])
    assert checks.relative_norm_where_finite(np.array([3, nan, 5]), expected) == pytest.approx(0.2)
    assert checks.relative_norm_where_finite(np.array([3, 0, 4]), expected) == np.inf


def test_idle_processes_are_stopped_and_end_with_the_suite():
    first = contender("a")
    with closing(Processes(IN_PROCESSES, threads=1)) as processes:
        finished = race(case_of(first, contender("b"), references=[first]), processes, rounds=2)
        pids = {entry.inspect() for entry in finished.finishers.values()}
        assert [state_of(pid) for pid in pids] == ["T", "T"]
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_a_peer_that_dies_or_hangs_costs_only_its_own_time(monkeypatch):
    monkeypatch.setattr(race_module, "CUT_OFF_SECONDS", 0.1)
    sound = contender("sound", "peer")
    dying, hanging = Contender("dying", fake_contenders.die, "peer"), Contender("hanging", fake_contenders.hang, "peer")
    timings = timings_of(case_of(sound, dying, hanging, references=[sound]), suite=IN_PROCESSES)
    assert timings["sound"].rounds == [1, 1, 1]
    assert timings["dying"].failure == "died (Killed)"
    assert timings["hanging"].failure.startswith("took over")


@pytest.mark.parametrize(
    ("suite", "expected"),
    [
        (IN_PROCESSES, (1, "1", "0")),
        (replace(IN_PROCESSES, environment=DEFAULT_ALLOCATOR, sets_threads=False), (1, None, None)),
    ],
)
def test_the_suite_alone_sets_cores_threads_and_the_allocator(monkeypatch, suite, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "5")
    with closing(Processes(suite, threads=1)) as processes:
        assert processes.call_apart("probe", fake_contenders.settings) == expected
