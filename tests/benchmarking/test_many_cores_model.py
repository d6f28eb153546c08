"""The queue of the benchmark's model of large teams."""

import pytest

from benchmarks.suites.many_cores import pass_seconds


@pytest.mark.parametrize(
    ("threads", "tasks_per_grab", "tasks", "expected"),
    [(1, 1, [1, 2, 3], 6), (64, 1, [1] * 66, 2), (2, 1, [3, 1, 1, 1], 3), (2, 2, [3, 1, 1, 1], 4)],
)
def test_a_pass_lasts_until_its_last_thread_is_done(threads, tasks_per_grab, tasks, expected):
    assert pass_seconds(threads, tasks_per_grab, tasks) == expected
