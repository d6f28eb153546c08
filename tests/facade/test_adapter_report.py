"""The report that the adapters share, with no framework behind it."""

import time

from convgrad._adapter.records import Entry
from convgrad._adapter.report import Recorder, Report, Stopwatch

SHAPES = ((2, 3, 5), (4, 3, 1))


def test_calls_are_summed_by_operator_shapes_and_reason_while_a_report_is_open():
    recorder, other = Recorder("Paddle"), Recorder("JAX")
    recorder.add(Entry("conv", SHAPES, None, 1, 8.0))
    with Report(recorder) as report, Report(other) as unrelated:
        recorder.add(Entry("conv", SHAPES, None, 1, 0.25))
        with Report(recorder) as inner:
            recorder.add(Entry("conv", SHAPES, None, 4, 0.5))
        recorder.add(Entry("conv", SHAPES, "it is empty", 1, 1.0))
    recorder.add(Entry("conv", SHAPES, None, 1, 8.0))
    assert report.entries == [("conv", SHAPES, "it is empty", 1, 1.0), ("conv", SHAPES, None, 5, 0.75)]
    assert inner.entries == [("conv", SHAPES, None, 4, 0.5)]
    assert not unrelated.entries
    assert repr(report) == str(report)  # as a notebook shows it
    assert str(report).splitlines() == [
        "On convgrad: 5 calls, 750.00 ms",
        "      5     750.00 ms  conv  [2, 3, 5] [4, 3, 1]",
        "Left to Paddle: 1 call, 1000.00 ms",
        "      1    1000.00 ms  conv  [2, 3, 5] [4, 3, 1]: it is empty",
    ]


def test_the_time_of_a_call_leaves_out_the_listed_calls_that_it_makes(monkeypatch):
    recorder = Recorder("Paddle")
    with monkeypatch.context() as patch, Report(recorder) as report:
        patch.setattr(time, "perf_counter", iter([0.0, 1.0, 5.0, 7.0]).__next__)
        outer, inner = Stopwatch(recorder), Stopwatch(recorder)
        assert not outer.saw_listed_calls
        inner.record("conv", SHAPES, None)
        assert outer.saw_listed_calls
        outer.record("resnet_unit", SHAPES, "it is too small")
    assert {entry.operator: entry.seconds for entry in report.entries} == {"conv": 4.0, "resnet_unit": 3.0}
