"""The journals, and the text that is made of them."""

import time

import pytest

from convgrad._adapter.records import Comparison, Entry, Totals
from convgrad._adapter.report import Recorder, Report
from convgrad._launcher import summary
from convgrad._launcher.journal import Journal, Process, Run, read_journals
from convgrad._launcher.settings import Settings

NARROW, WIDE = ((8, 16, 9, 9), (16, 16, 3, 3)), ((8, 256, 9, 9), (128, 256, 1, 1))


def lines_of(*records, processes=None, framework="PyTorch", **settings):
    totals = Totals()
    for record in records:
        totals.add(record)
    processes = processes or [Process(sum(entry.seconds for entry in totals.entries), 10.0)]
    return summary.describe_run({framework: Run(totals, processes)}, Settings(**settings)).splitlines()


def advice_of(*records, **settings):
    return " ".join(line for line in lines_of(*records, **settings) if line.startswith("Next: "))


def test_journals_add_up_and_do_not_grow_with_the_calls(tmp_path):
    recorders = [Recorder("PyTorch"), Recorder("PyTorch"), Recorder("JAX")]
    for recorder in recorders:
        Journal(tmp_path, Report(recorder, compares=True), time.monotonic() - 100)
        recorder.add(Entry("conv", NARROW, None, 1, 0.5))
        recorder.add(Entry("conv", NARROW, "a reason\nof two lines, ½", 1, 0.25))
        recorder.add(Comparison("conv", NARROW, 1, 0.5, 1.0, 1e-7, 2.0))
    sizes = [path.stat().st_size for path in sorted(tmp_path.iterdir())]
    for _ in range(1000):
        recorders[0].add(Entry("conv", NARROW, None, 10**9, 1 / 3))
    recorders[1].add(Comparison("conv", NARROW, 1, 0.5, 1.0, float("inf"), 0.0))
    assert [path.stat().st_size for path in sorted(tmp_path.iterdir())] == sizes
    (tmp_path / "Paddle.empty").touch()
    runs = read_journals(tmp_path)
    assert "Paddle" not in runs
    assert runs["PyTorch"].totals.entries == [
        ("conv", NARROW, None, 10**12 + 2, pytest.approx(1 + 1000 / 3)),
        ("conv", NARROW, "a reason\nof two lines, ½", 2, 0.5),
    ]
    assert runs["PyTorch"].totals.comparisons == [("conv", NARROW, 3, 1.5, 3.0, float("inf"), 4.0)]
    idle, threaded = sorted(runs["PyTorch"].processes)
    assert idle.call_seconds == 0.75
    assert idle.seconds >= 100 - 2.0
    assert threaded.seconds == threaded.call_seconds > 333
    assert [entry.calls for entry in runs["JAX"].totals.entries] == [1, 1]


def test_a_nearly_idle_worker_does_not_dilute_the_shares():
    lines = lines_of(
        Entry("convolution", NARROW, None, 1200, 4.0),
        Entry("native_batch_norm", NARROW, None, 1, 1.0),
        Entry("convolution", WIDE, "it is empty", 2, 0.5),
        Entry("native_batch_norm", WIDE, "it is empty", 3, 0.3),
        Comparison("convolution", NARROW, 1200, 3.0, 7.5, 2e-7, 2.0),
        processes=[Process(0.58, 50.0), Process(5.22, 9.0)],
        compare=True,
    )
    assert lines[:-1] == [
        "  calls  PyTorch, ms convgrad, ms speed-up difference",
        "   1200      7500.00      3000.00    2.50x    2.0e-07  convolution  [8, 16, 9, 9] [16, 16, 3, 3]",
        "",
        "convgrad: PyTorch's calls in a run of 9.00 s, without the time spent comparing",
        "Calls and times are summed over 2 processes. Shares are scaled to the busiest.",
        "Convolutions: 1,202 calls, 4.50 s, 45% of the run",
        "On convgrad: 1,201 calls, 5.00 s, 50% of the run",
        "  convolution: 1,200 calls, 4.00 s, 40% of the run",
        "  native_batch_norm: 1 call, 1.00 s, 10% of the run",
        "Left to PyTorch: 5 calls, 800 ms, 8% of the run",
        "  it is empty: 5 calls, 800 ms, 8% of the run",
        "Time saved: 4.50 s. These calls take 7.50 s in stock PyTorch and 3.00 s with convgrad (2.50x).",
        "Largest relative difference: 2.0e-07, in convolution  [8, 16, 9, 9] [16, 16, 3, 3]",
    ]


def test_the_summary_fits_a_screen_and_still_counts_every_call(monkeypatch):
    monkeypatch.setattr(summary, "gains_from_integers", lambda: True)
    records = [Comparison("convolution", WIDE, 1, 1.0, 2.0, 1e-3, 0.0), Entry("convolution", WIDE, None, 1, 3.0)]
    for number in range(50):
        records += [Entry(f"native_{number}", NARROW, None, 1, 0.01), Entry("conv", NARROW, f"why {number}", 1, 0.02)]
    lines = lines_of(*records, compare=True)
    lines = lines[lines.index("") + 1 :]
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert "  others: 46 calls, 920 ms, 9% of the run" in lines


def test_what_to_try_next(monkeypatch):
    monkeypatch.setattr(summary, "gains_from_integers", lambda: True)
    narrow, wide = (Entry("convolution", shapes, None, 1, 5.0) for shapes in (NARROW, WIDE))
    assert "--compare" in advice_of(narrow)
    assert "--compare" not in advice_of(narrow, compare=True) + advice_of(narrow, framework="Paddle")
    assert "--algorithm fast" in advice_of(wide)
    assert "--algorithm fast" not in advice_of(narrow) + advice_of(wide, algorithm="fast")
    assert "model.compile" in advice_of(narrow, Entry("native_batch_norm", NARROW, None, 1, 1.0))
    assert "model.compile" not in advice_of(narrow)
    assert "elsewhere" in advice_of(narrow._replace(seconds=0.5))
    assert "left to PyTorch" in advice_of(narrow._replace(reason="it is empty"))
    assert "without convgrad" in advice_of(narrow, Comparison("convolution", NARROW, 1, 5.0, 4.0, 0.0, 0.0))
    assert "--algorithm direct" in advice_of(narrow, Comparison("convolution", NARROW, 1, 5.0, 9.0, 1e-3, 0.0))
    monkeypatch.setattr(summary, "gains_from_integers", lambda: False)
    assert "--algorithm fast" not in advice_of(wide)
